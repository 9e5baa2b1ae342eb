"""The autoscaler among scripted workers."""

import pytest
from prometheus_client import REGISTRY

from cluster_api.config import load_config
from cluster_api.proto.worker_pb2 import Load, Report
from router.autoscale.scaler import Autoscaler
from tests.support.scripted import Stage


class Scaled(Stage):
    def __init__(self, **settings):
        super().__init__()
        config, self.events = load_config(overrides=settings, environment={}), []
        self.scaler = Autoscaler(config, self.fleet, 0, self.events.append)

    def fill(self, name, percent):
        load = Load(used_bytes=percent, capacity_bytes=100)
        self.fleet.on_report(self.add(name).handle, Report(load=load))


@pytest.mark.parametrize("change_roles", [False, True])
def test_a_full_decode_pool_wants_more_and_takes_a_worker_only_if_allowed(change_roles):
    stage = Scaled(autoscale={"change_roles": change_roles})
    spare = [stage.add(name, "prefill") for name in ("p0", "p1")]
    stage.fill("d", 95)
    for now in range(1, 70):
        stage.scaler.tick(now, 0, 0, 0)
    assert REGISTRY.get_sample_value("baton_wanted_workers", {"role": "decode"}) == 2
    assert [worker.received("set_role") for worker in spare] == [[], ["decode"] * change_roles]
    assert stage.events.count("the decode pool wants 2, not 1") == 1


def test_a_colocated_cluster_wants_no_prefill_worker_and_a_group_counts_once():
    stage = Scaled(prefill={"count": 0})
    stage.add("rank0", domain="group"), stage.add("rank1", domain="group")
    stage.scaler.tick(1, 0, 0, 0)
    sizes = [(size.role, size.ready, size.wanted) for size in stage.scaler.sizes]
    assert sizes == [("prefill", 0, 0), ("decode", 1, 1)]


def test_refusals_raise_the_demand_only_while_they_go_on():
    stage = Scaled()
    stage.fill("d", 50)
    for now in range(1, 301):
        stage.scaler.tick(now, 10 * now, 5 * now, 0)
    assert stage.scaler.sizes[1].demand > 0.7
    for now in range(301, 601):
        stage.scaler.tick(now, 10 * now, 1500, 0)
    assert stage.scaler.sizes[1].demand == pytest.approx(0.5, abs=0.01)

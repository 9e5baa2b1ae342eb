"""Which processes and reservations a set of flags leads to."""

import random

import pytest

from baton.launch.local import plan_children
from baton.launch.on_ray.bundles import plan_reservation
from baton.launch.on_ray.scaling import Member, Resize, plan_resize, read_wanted
from baton.launch.ports import free_ports
from baton.launch.ranks import gpus_of_ranks
from baton.launch.topology import Topology, read_topology
from cluster_api.config import load_config
from cluster_api.config.ray import RayConfig
from cluster_api.errors import UserError


def test_the_last_spelling_of_a_flag_counts():
    flags = ["-tp", "2", "--seed", "1", "--tensor_parallel_size=4", "-dp=2", "--dtype", "a_b"]
    assert read_topology(flags) == Topology(tensor_parallel_size=4, data_parallel_size=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-tp two", "tensor-parallel-size"),
        ("-dp 0", "start at 1"),
        ("-pp 0", "start at 1"),
        ("-tp 2 -dcp 4", "must divide"),
        ("--nnodes 2 --node-rank 2", "from 0 to 1"),
        ("--nnodes 2 -dp 3 --master-addr a", "multiple"),
        ("--nnodes 2", "needs --master-addr"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        read_topology(flags.split())


def test_the_router_is_told_of_every_rank_and_each_group_has_its_own_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr("baton.launch.local.visible_gpus", lambda: list("abcdef"))
    settings = {"decode.count": 2, "decode.vllm_args": ["-dp", "2"], "prefill.vllm_args": ["-tp=2"]}
    config = load_config(None, settings | {"pool.ssd_path": str(tmp_path)}, {})
    children = {child.name: child for child in plan_children(config, [], tmp_path)}

    def values(name, flag):
        return [a.rsplit("=")[-1].rsplit(":")[-1] for a in children[name].arguments if flag in a]

    workers = ("prefill-0", "decode-0", "decode-1")
    assert [children[n].environment["CUDA_VISIBLE_DEVICES"] for n in workers] == [
        "a,b",
        "c,d",
        "e,f",
    ]
    prefill, first, second = (int(values(name, "--port")[0]) for name in workers)
    assert list(map(int, values("router", "--worker"))) == [
        prefill,
        first,
        first + 1,
        second,
        second + 1,
    ]
    assert values("decode-0", "rpc-port") != values("decode-1", "rpc-port")
    assert load_config(tmp_path / "config.json", {}, {}).pool.ssd_path == tmp_path


@pytest.mark.parametrize(
    ("flags", "node_gpus", "bundles", "engines", "uses_ray_executor"),
    [
        ("", 0, [{"CPU": 1}], [[0]], False),
        ("-tp 8", 8, [{"CPU": 8, "GPU": 8}], [[0]], False),
        ("-tp 2 -pp 2 -dcp 2", 8, [{"CPU": 4, "GPU": 4}], [[0]], False),
        ("-pp 2", 1, [{"CPU": 1, "GPU": 1}] * 2, [[0, 1]], True),
        ("-dp 3", 2, [{"CPU": 1, "GPU": 1}] * 3, [[0], [1], [2]], False),
        ("-tp 2 -dp 2", 1, [{"CPU": 1, "GPU": 1}] * 4, [[0, 1], [2, 3]], True),
    ],
)
def test_an_engine_spans_nodes_only_if_it_fits_none(
    flags, node_gpus, bundles, engines, uses_ray_executor
):
    plan = plan_reservation(RayConfig(), "decode", read_topology(flags.split()), node_gpus)
    assert plan.bundles == bundles
    assert [list(own) for own in plan.engines] == engines
    assert plan.uses_ray_executor == uses_ray_executor


def test_a_pool_shrinks_by_its_unready_and_then_its_newest_workers():
    members = [
        Member("decode-0", "decode", is_serving=False),
        Member("prefill-0", "decode", is_serving=True),
        Member("decode-1", "decode", is_serving=True),
    ]
    wanted = read_wanted(
        'baton_wanted_workers{role="prefill"} 2.0\nbaton_wanted_workers{role="decode"} 1.0\nup 1\n'
    )
    assert plan_resize(members, wanted) == Resize(["prefill"] * 2, ["decode-1", "decode-0"])
    assert plan_resize(members, {"decode": 3}) == plan_resize(members, {}) == Resize()


@pytest.mark.parametrize(
    ("gpus", "settings", "protocol"),
    [
        (["0"], {}, "nvlink_intra"),
        ([], {}, "tcp"),
        (["MIG-1"], {}, "tcp"),
        (["0"], {"transfer.protocol": "tcp"}, "tcp"),
        (["0"], {"discovery.file": "workers.txt"}, "tcp"),
    ],
)
def test_gpu_workers_on_one_host_use_the_gpu_transport_unless_told(
    gpus, settings, protocol, tmp_path, monkeypatch
):
    monkeypatch.setattr("baton.launch.local.visible_gpus", lambda: gpus)
    plan_children(load_config(None, settings, {}), [], tmp_path)
    assert load_config(tmp_path / "config.json", {}, {}).transfer.protocol == protocol


@pytest.mark.parametrize(
    ("flags", "gpus", "visible", "ids"),
    [
        ("-dp 2 -tp 2", "abcde", "a,b,c,d,e", ["0,1", "2,3"]),
        ("-dp 2 -pp 2 -tp 2 -dcp 2", "abcdefgh", "a,b,c,d,e,f,g,h", ["0,1,2,3", "4,5,6,7"]),
        ("-dp 4 --nnodes 2 --node-rank 1 --master-addr a", "ab", "a,b", ["0", "1"]),
        ("-dp 3", "aba", "a,b", ["0", "1", "0"]),
        ("-dp 2 --device-ids 5,3", "abcdef", None, ["5", "3"]),
    ],
)
def test_data_parallel_ranks_see_every_gpu_and_use_their_own(flags, gpus, visible, ids):
    environment = {"CUDA_VISIBLE_DEVICES": visible} if visible else {}
    expected = [(environment, [f"--device-ids={own}"]) for own in ids]
    assert gpus_of_ranks(read_topology(flags.split()), gpus) == expected


def test_stages_need_gpus_of_their_own():
    with pytest.raises(UserError, match="need 4 GPUs, and it has 3"):
        gpus_of_ranks(read_topology(["-dp=2", "-pp=2"]), "abc")


def test_a_port_that_is_chosen_but_not_bound_yet_is_not_chosen_again(monkeypatch):
    (first,) = free_ports("127.0.0.1", 1)
    draws, draw = iter([first + 1]), random.randrange
    monkeypatch.setattr(random, "randrange", lambda *span: next(draws, None) or draw(*span))
    assert free_ports("127.0.0.1", 1)[0] not in (first, first + 1)

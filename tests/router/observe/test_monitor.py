"""What the router reports about requests that run on scripted workers."""

from collections import Counter

import pytest
from prometheus_client import REGISTRY

from cluster_api.config import load_config
from cluster_api.keys import pack_tokens
from cluster_api.proto import generation_pb2 as pb
from router.observe import metrics
from router.observe.history import TrafficHistory
from router.observe.latencies import LatencyHistogram, quantile
from router.observe.monitor import Monitor
from router.request.lifecycle import RequestLifecycle
from tests.support.scripted import Stage


class Watched(Stage):
    def __init__(self, **settings):
        super().__init__()
        self.monitor = Monitor(load_config(overrides=settings, environment={}), self.fleet, 0)
        self._before = self._samples()

    def ask(self, max_tokens=5):
        request = pb.GenerateRequest(request_id="r", packed_token_ids=pack_tokens(range(10)))
        request.sampling.max_tokens = max_tokens
        meter = self.monitor.meter(request)
        parts = request, self.fleet, self.dispatcher, meter.observe, meter
        RequestLifecycle(*parts, config=self.config, clock=self.clock).start()

    def tick(self, seconds=0.5):
        super().tick(seconds)
        self.monitor.tick(self.clock.now, 0)

    def added(self, name, *labels):
        return self._samples()[f"baton_{name}", *labels] - self._before[f"baton_{name}", *labels]

    def _samples(self):
        samples = (sample for family in REGISTRY.collect() for sample in family.samples)
        return Counter({(each.name, *each.labels.values()): each.value for each in samples})


def test_each_stage_of_a_request_is_counted_once():
    stage = Watched()
    stage.add("p", "prefill"), stage.add("d")
    stage.ask(max_tokens=5)
    stage.dispatcher.place("d", "p")
    stage.run(5)
    for name in ("queue", "prefill", "transfer", "first_token", "request"):
        assert stage.added(f"{name}_seconds_count") == 1, name
    assert (stage.added("inter_token_seconds_count"), stage.added("output_tokens_total")) == (4, 5)
    assert stage.added("placements_total", "disaggregated") == 1
    assert stage.added("missed_tokens_total", "new_tokens") == 10
    assert stage.added("running_requests") == 0
    (record,) = stage.monitor.activity().requests
    assert (record.outcome, record.output_tokens) == ("length", 5)
    assert 0 < record.placements[0].seconds < record.first_token_seconds < record.ended_seconds


def test_a_failover_shows_as_one_request_with_two_placements():
    stage = Watched()
    stage.add("a"), stage.add("b")
    stage.ask(max_tokens=6)
    stage.dispatcher.place("a")
    stage.run(1)
    stage.kill("a")
    stage.dispatcher.place("b")
    stage.run(4)
    activity = stage.monitor.activity()
    steps = [(step.decode_worker, step.moved_because) for step in activity.requests[0].placements]
    assert steps == [("a", ""), ("b", "worker_lost")]
    assert activity.events[0].text == "a left: lost"
    assert stage.added("failovers_total", "worker_lost") == 1
    assert (stage.added("first_token_seconds_count"), stage.added("output_tokens_total")) == (1, 6)


def test_a_flood_of_refusals_is_counted_in_bounded_memory():
    stage = Watched()
    for _ in range(300):
        stage.ask()
        stage.dispatcher.refuse(pb.Error.OVERLOADED)
    stage.run(1)
    activity = stage.monitor.activity()
    assert (
        stage.added("errors_total", "overloaded") == activity.last_minute.counts["refused"] == 300
    )
    assert [record.outcome for record in activity.requests] == ["overloaded"] * 100


def test_tokens_that_come_together_share_their_gap():
    latencies = LatencyHistogram("gaps", "")
    latencies.add(0.036, 4)
    latencies.add(1e6)
    samples = {(s.name, *s.labels.values()): s.value for s in next(latencies.collect()).samples}
    assert [samples["gaps_bucket", le] for le in ("0.0075", "0.01", "+Inf")] == [0, 4, 5]
    assert samples["gaps_sum",] == 1e6 + 0.036
    assert quantile(latencies.counts, 0.4) == pytest.approx(0.00875)
    assert quantile(latencies.counts, 0.99) == 750


def test_history_keeps_five_minutes_and_cuts_them_at_the_same_places():
    history, ends = TrafficHistory(), set()
    for now in range(400):
        history.totals["arrived"] += 2
        metrics.FIRST_TOKEN.add(0.5)
        history.mark(now)
        if now > 390:
            ends |= {interval.ended_at % 3 for interval in history.intervals()}
    assert ends == {0}
    assert [interval.counts["arrived"] for interval in history.intervals()] == [6] * 99
    assert (history.last(60).seconds, history.last(60).counts["arrived"]) == (60, 120)
    assert 0.4 < history.last(60).first_token["p50"] <= 0.5

"""A worker's real reporter, and routers that must learn as much from fewer reports."""

from types import SimpleNamespace as Fields

import pytest

from cluster_api.config import load_config
from cluster_api.proto.worker_pb2 import Hello, Load, Report, Step
from cluster_api.steady_reports import SkippedSteps
from engine_host import reporter
from engine_host.session import RouterSession
from router.autoscale.scaler import Autoscaler
from router.scheduling.dispatcher import Dispatcher
from router.workers.fleet import Fleet, WorkerHandle

HELLO = Hello(worker_id="d", role="decode", max_running=1000)
DECODE = Step(num_decodes=8, num_decode_pairs=8000, seconds=0.02)
PREFILL = Step(num_decodes=8, num_prefill_tokens=512, num_chunks=1, seconds=0.2)


class Router:
    def __init__(self, clock):
        config = load_config(overrides={"admission.inter_token_seconds": 0.05}, environment={})
        self.fleet, self.heard, self.commands = Fleet(), [], []
        self.dispatcher = Dispatcher(config, self.fleet, clock)
        self.scaler = Autoscaler(config, self.fleet, clock(), print, clock)
        self.handle = WorkerHandle("d:1", HELLO, self.commands.append)
        self.fleet.join(self.handle)
        self.session = RouterSession(self.hear)

    def hear(self, report):
        self.heard.append(report)
        self.fleet.on_report(self.handle, report)

    @property
    def view(self):
        return self.dispatcher.loads()[0]


class Worker:
    """Its streams are all `owner`'s."""

    def __init__(self, monkeypatch):
        self.now, self.ended = 100.0, None
        self.load = Load(num_running=8, capacity_bytes=10**9)
        self.owner, self.other = self.routers = [Router(lambda: self.now) for _ in range(2)]
        meter = Fields(take=lambda: self.ended)
        monkeypatch.setattr(reporter, "time", Fields(monotonic=lambda: self.now))
        monkeypatch.setattr(reporter, "StepMeter", lambda *_: meter)
        monkeypatch.setattr(reporter.metrics, "watch_load", id)
        monkeypatch.setattr(reporter.metrics, "watch_role", id)
        snapshots = Fields(
            take_changes=lambda: ([], [], [], [], 0),
            list_parked=list,
            list_pooled=list,
            pool=Fields(costs=Fields(on_prefill=max)),
        )
        engine = Fields(
            snapshots=snapshots,
            is_synchronous=False,
            add_observer=id,
            measure_load=lambda: self.load,
        )
        sessions = [router.session for router in self.routers]
        self.reporter = reporter.Reporter(engine, HELLO, sessions, Fields(discount=id), id)
        self.idle(0)

    def run(self, step, count=1, has_tokens=True):
        for _ in range(count):
            self.load.used_bytes += 100
            if has_tokens:
                self.owner.session.report.tokens.request_ids.append("a")
                self.owner.session.report.tokens.token_ids.append(1)
            self._report(step, step.seconds)

    def idle(self, seconds):
        self._report(None, seconds)

    def _report(self, step, seconds):
        self.now, self.ended = self.now + seconds, step
        self.reporter.report(is_draining=False)
        for router in self.routers:
            router.scaler.tick(self.now, 0, 0, 0)


@pytest.fixture
def worker(monkeypatch):
    return Worker(monkeypatch)


def test_only_the_router_with_streams_hears_every_step(worker):
    worker.run(DECODE, 500)
    assert len(worker.owner.heard) == 1 + 500
    assert len(worker.other.heard) == 1 + 39  # every thirteenth
    assert [report.sequence for report in worker.other.heard] == list(range(1, 41))
    assert worker.other.commands == []


def test_a_router_hears_the_steps_between_its_streams_tokens(worker):
    for _ in range(10):
        worker.run(DECODE)
        worker.run(DECODE, 3, has_tokens=False)
    assert len(worker.owner.heard) == 1 + 40


@pytest.mark.parametrize(
    "news",
    [
        {"stored": [{"key": b"k"}]},
        {"evicted": [b"k"]},
        {"offers": [{"lease_id": "l"}]},
        {"pulls": [{"attempt_id": "a"}]},
        {"outputs": [{"request_id": "a"}]},
        {"canary": {"ran_alone": True}},
        {"fault": "NaN"},
        {"not_kept": [b"k"]},
    ],
)
def test_news_goes_out_with_its_own_step(worker, news):
    worker.run(DECODE, 3)
    worker.other.session.report.MergeFrom(Report(**news))
    worker.run(DECODE)
    assert worker.other.heard[2:] == [Report(sequence=3, step=DECODE, load=worker.load, **news)]


@pytest.mark.parametrize(
    "change",
    [
        {"num_running": 7},
        {"num_waiting": 1},
        {"num_pending_prefill_tokens": 9},
        {"used_bytes": 10**8},
    ],
)
def test_a_change_of_load_goes_out_at_once(worker, change):
    worker.run(DECODE, 3)
    worker.load.MergeFrom(Load(**change))
    worker.run(DECODE)
    assert worker.other.handle.load == worker.load


def test_every_step_with_a_prompt_goes_out(worker):
    for _ in range(5):
        worker.run(DECODE, 3)
        worker.run(PREFILL)
    assert sum(report.step == PREFILL for report in worker.other.heard) == 5


def test_both_routers_learn_the_same_of_a_worker_that_decodes_prefills_and_rests(worker):
    for _ in range(30):
        worker.load.num_running = 0
        for seconds in (0, 0.25, 0.25):
            worker.idle(seconds)
        worker.load.num_running = 8
        worker.run(DECODE, 60)
        worker.run(PREFILL)
    owner, other = worker.routers
    assert len(other.heard) < len(owner.heard) / 6
    assert owner.view.busy_share == pytest.approx(1.4 / 1.9, abs=0.03)
    for name in ("busy_share", "prefill_share", "token_gap_seconds", "slowdown"):
        assert getattr(other.view, name) == pytest.approx(getattr(owner.view, name), rel=0.02)
    ours, theirs = (router.scaler.sizes[1] for router in worker.routers)
    assert ours.limited_by == theirs.limited_by == "inter_token"
    assert theirs.demand == pytest.approx(ours.demand, rel=0.02)


def test_a_router_without_streams_sees_a_slow_worker_within_a_second(worker):
    worker.run(DECODE, 300)
    usual = worker.other.view.token_gap_seconds
    worker.run(Step(num_decodes=8, num_decode_pairs=8000, seconds=0.06), 16)
    assert worker.other.view.token_gap_seconds > 1.5 * usual


@pytest.mark.parametrize(
    ("last", "seconds", "expected"),
    [
        (Report(step=DECODE, load=Load(num_running=8)), 0.26, (DECODE, 12)),
        (Report(step=DECODE, load=Load(num_running=8)), 0.025, None),
        (Report(step=DECODE, load=Load(num_running=8)), 0.0, None),
        (Report(step=DECODE, load=Load(num_running=8)), 60, (DECODE, 25)),
        (Report(step=DECODE, load=Load(num_running=0)), 0.26, None),
        (Report(step=PREFILL, load=Load(num_running=8)), 0.26, None),
    ],
)
def test_only_the_time_after_a_steady_report_counts_as_steps(last, seconds, expected):
    skipped = SkippedSteps()
    skipped.before(last, 5)
    assert skipped.before(Report(step=DECODE), 5 + seconds) == expected

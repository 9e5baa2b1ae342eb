"""What every router hears after a step: the cache's changes, the load and the step's cost."""

import time
from collections.abc import Callable, Sequence

from cluster_api.proto.worker_pb2 import Hello, Load, Step
from engine_host import metrics
from engine_host.engine import InferenceEngine
from engine_host.prober import Prober
from engine_host.session import RouterSession
from engine_host.steps import StepMeter

HEARTBEAT_SECONDS = 0.25


class Reporter:
    """Sends each session's report after a step, on the engine's thread.

    A router hears every change to the cache and the pool, in order, or else a hello with all of it.
    """

    def __init__(
        self,
        engine: InferenceEngine,
        hello: Hello,
        sessions: Sequence[RouterSession],
        prober: Prober,
        on_step: Callable[[Step], None],
    ) -> None:
        """`hello` and `sessions` are the host's own, and change under it."""
        self._engine, self._snapshots, self._on_step = engine, engine.snapshots, on_step
        self._hello, self._sessions, self._prober = hello, sessions, prober
        self._meter = StepMeter(engine.snapshots, engine.is_synchronous)
        engine.add_observer(self._meter)
        self._load = Load()
        self._reported_at = 0.0
        metrics.watch_load(self._load)
        metrics.watch_role(hello)

    def report(self, is_draining: bool) -> None:
        evicted, stored, unpooled, pooled, num_unparked = self._snapshots.take_changes()
        metrics.EVICTIONS.inc(num_unparked)
        step, now = self._meter.take(), time.monotonic()
        if step:
            metrics.record_step(step)
            self._on_step(step)
            self._snapshots.pool.costs.on_prefill(step.num_prefill_tokens, step.seconds)
        load = self._engine.measure_load()
        self._prober.discount(load)
        is_due = load != self._load or now - self._reported_at >= HEARTBEAT_SECONDS
        if is_due:
            self._load.CopyFrom(load)
            self._reported_at = now
        for session in self._sessions:
            report = session.report
            if session.needs_hello:
                session.needs_hello = False
                report.hello.CopyFrom(self._hello)
                report.stored.extend(self._snapshots.list_parked())
                report.pooled.extend(self._snapshots.list_pooled())
            else:
                report.evicted.extend(evicted)
                report.stored.extend(stored)
                report.pooled.extend(pooled)
            report.unpooled.extend(unpooled)
            if step:
                report.step.CopyFrom(step)
            if is_due or report.ListFields():
                report.load.CopyFrom(load)
                report.is_draining = is_draining
                session.flush(now)

    def say_busy(self) -> None:
        """From the watchdog's thread."""
        for session in list(self._sessions):
            session.say_busy()

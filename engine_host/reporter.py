"""What every router hears after a step: the cache's changes, the load and the step's cost."""

import time
from collections.abc import Sequence

from cluster_api.proto.worker_pb2 import Hello, Load
from engine_host import metrics
from engine_host.prober import Prober
from engine_host.session import RouterSession
from engine_host.status import measure_load
from engine_host.steps import StepMeter
from engine_host.vllm_adapter.engine import VllmEngine

HEARTBEAT_SECONDS = 0.25


class Reporter:
    def __init__(
        self, engine: VllmEngine, hello: Hello, sessions: Sequence[RouterSession], prober: Prober
    ) -> None:
        """`hello` and `sessions` are the host's own, and change under it."""
        self._engine, self._scheduler = engine, engine.scheduler
        self._hello, self._sessions, self._prober = hello, sessions, prober
        self._meter = StepMeter(engine.scheduler)
        self._load = Load()
        self._reported_at = 0.0
        metrics.watch_load(self._load)
        metrics.watch_role(hello)

    def report(self, is_draining: bool) -> None:
        evicted, stored = self._scheduler.cache.take_changes()
        directory = self._scheduler.pool.directory
        unpooled, pooled = directory.take_changes()
        metrics.EVICTIONS.inc(len(evicted))
        step, now = self._meter.take(), time.monotonic()
        if step:
            metrics.record_step(step)
            self._scheduler.step_policy.observe(step)
        load = measure_load(self._engine)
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
                report.stored.extend(snapshot.info() for snapshot in self._scheduler.cache)
                report.pooled.extend(directory.infos())
            else:
                report.evicted.extend(evicted)
                report.stored.extend(snapshot.info() for snapshot in stored)
                report.pooled.extend(pooled)
            report.unpooled.extend(unpooled)
            if step:
                report.step.CopyFrom(step)
            if is_due or report.ListFields():
                report.load.CopyFrom(load)
                report.is_draining = is_draining
                session.flush()

    def say_busy(self) -> None:
        """From the watchdog's thread."""
        for session in list(self._sessions):
            session.say_busy()

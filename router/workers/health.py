"""Which workers stay in rotation: those that make progress and answer the canary rightly."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from cluster_api.config.health import HealthConfig
from cluster_api.proto.worker_pb2 import Canary, Command, Report
from router.workers.canary import fixed_tolerance, judge
from router.workers.fleet import Fleet, WorkerHandle

# Canaries in a row, wrong or right, that take a worker out or bring it back.
NUM_CANARIES_TO_DECIDE = 2
_RECHECK_SECONDS = 1.0


@dataclass
class _CanarySchedule:
    canary_due_at: float
    num_contrary: int = 0
    """Canaries in a row that speak against the worker's present state."""


class HealthChecker:
    """Marks workers unhealthy and healthy again, by their silence, faults and canaries.

    Owns each worker's canary schedule. Called only on the router's event loop, by the fleet and
    the main loop's tick. A fault, a stall or a wrong first canary takes a worker out at once; later
    canaries change its state only when `NUM_CANARIES_TO_DECIDE` in a row agree.
    """

    def __init__(self, config: HealthConfig, fleet: Fleet, now: float) -> None:
        self._config, self._fleet, self._now = config, fleet, now
        self._records: WeakKeyDictionary[WorkerHandle, _CanarySchedule] = WeakKeyDictionary()
        fleet.add_inspector(self._inspect)

    def tick(self, now: float) -> None:
        """Call several times a second."""
        # While this process was held up it could hear nobody, which is not the workers' fault.
        elapsed, self._now = min(now - self._now, 1.0), now
        self._fleet.advance_time(elapsed)
        for worker in self._fleet.connected():
            if (record := self._records.get(worker)) is None:
                continue
            worker.silent_seconds += elapsed
            if worker.silent_seconds > self._config.stall_seconds and not worker.fault:
                self._mark_unhealthy(worker, f"no progress for {self._config.stall_seconds:g} s")
            if now >= record.canary_due_at:
                record.canary_due_at = float("inf")
                worker.send(Command(canary=True))

    def _inspect(self, worker: WorkerHandle, report: Report) -> None:
        if (record := self._records.get(worker)) is None:
            record = self._records[worker] = _CanarySchedule(self._next_canary())
            # It may have been wrong from its start, or have gone wrong while it was away.
            if problem := self._judge(worker, worker.hello.first_canary):
                self._mark_unhealthy(worker, problem)
        worker.silent_seconds = 0.0
        if report.fault:
            self._mark_unhealthy(worker, report.fault)
        elif report.HasField("canary"):
            self._on_canary(worker, record, self._judge(worker, report.canary))

    def _on_canary(self, worker: WorkerHandle, record: _CanarySchedule, problem: str) -> None:
        is_contrary = bool(problem) != bool(worker.fault)
        record.num_contrary = record.num_contrary + 1 if is_contrary else 0
        record.canary_due_at = self._now + _RECHECK_SECONDS
        if record.num_contrary >= NUM_CANARIES_TO_DECIDE and problem:
            self._mark_unhealthy(worker, problem)
        elif record.num_contrary >= NUM_CANARIES_TO_DECIDE:
            record.num_contrary = 0
            self._fleet.mark_healthy(worker)
        elif not problem and not worker.fault:
            record.canary_due_at = self._next_canary()

    def _judge(self, worker: WorkerHandle, latest: Canary) -> str:
        peers = [
            other.hello.first_canary
            for other in self._fleet.connected()
            if other is not worker and other.group == worker.group
        ]
        tolerance = self._config.canary_tolerance or fixed_tolerance(worker.hello.traits)
        return judge(latest, worker.hello.first_canary, peers, tolerance)

    def _mark_unhealthy(self, worker: WorkerHandle, fault: str) -> None:
        record = self._records[worker]
        record.num_contrary, record.canary_due_at = 0, self._now + _RECHECK_SECONDS
        self._fleet.mark_unhealthy(worker, fault)

    def _next_canary(self) -> float:
        return self._now + (self._config.canary_seconds or float("inf"))

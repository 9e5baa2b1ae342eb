"""Which workers stay in rotation: those that make progress and answer the canary rightly."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from cluster_api.config.health import HealthConfig
from cluster_api.proto.worker_pb2 import Canary, Command, Report
from router.workers.canary import CanaryCamp, agree, fixed_tolerance, judge
from router.workers.fleet import Fleet, WorkerHandle

# Canaries in a row, wrong or right, that take a worker out or bring it back.
NUM_CANARIES_TO_DECIDE = 2
_RECHECK_SECONDS = 1.0
_MIN_CANARIES_PER_TICK = 8


@dataclass
class _CanarySchedule:
    canary_due_at: float
    camp: CanaryCamp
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
        self._camps: dict[str, list[CanaryCamp]] = {}
        fleet.add_inspector(self._inspect)

    def tick(self, now: float) -> None:
        """Call several times a second."""
        # While this process was held up it could hear nobody, which is not the workers' fault.
        elapsed, self._now = min(now - self._now, 1.0), now
        self._fleet.advance_time(elapsed)
        records = {w: record for w in self._fleet.connected() if (record := self._records.get(w))}
        self._count_camps(records.values())
        due = []
        for worker, record in records.items():
            worker.silent_seconds += elapsed
            if worker.silent_seconds > self._config.stall_seconds and not worker.fault:
                self._mark_unhealthy(worker, f"no progress for {self._config.stall_seconds:g} s")
            if now >= record.canary_due_at:
                due.append(worker)
        # Workers that joined together would answer together for ever, and hold up the loop.
        even = math.ceil(len(records) * elapsed / (self._config.canary_seconds or math.inf))
        due.sort(key=lambda worker: records[worker].canary_due_at)
        for worker in due[: _MIN_CANARIES_PER_TICK + even]:
            records[worker].canary_due_at = float("inf")
            worker.send(Command(canary=True))

    def _inspect(self, worker: WorkerHandle, report: Report) -> None:
        if (record := self._records.get(worker)) is None:
            record = _CanarySchedule(self._next_canary(), self._join_camp(worker))
            self._records[worker] = record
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
        camp, camps = self._records[worker].camp, self._camps.get(worker.group, ())
        return judge(latest, worker.hello.first_canary, camp, camps, self._tolerance(worker))

    def _tolerance(self, worker: WorkerHandle) -> float | None:
        return self._config.canary_tolerance or fixed_tolerance(worker.hello.traits)

    def _join_camp(self, worker: WorkerHandle) -> CanaryCamp:
        first, tolerance = worker.hello.first_canary, self._tolerance(worker)
        camps = self._camps.setdefault(worker.group, [])
        camp = next((each for each in camps if agree(first, each.canary, tolerance)), None)
        if camp is None:
            camps.append(camp := CanaryCamp(first))
        camp.size += 1
        return camp

    def _count_camps(self, records: Iterable[_CanarySchedule]) -> None:
        """Nobody is told when an unhealthy worker leaves, so they are counted again."""
        sizes = Counter(record.camp for record in records)
        for camp, size in sizes.items():
            camp.size = size
        self._camps = {
            group: left
            for group, camps in self._camps.items()
            if (left := [camp for camp in camps if camp in sizes])
        }

    def _mark_unhealthy(self, worker: WorkerHandle, fault: str) -> None:
        record = self._records[worker]
        record.num_contrary, record.canary_due_at = 0, self._now + _RECHECK_SECONDS
        self._fleet.mark_unhealthy(worker, fault)

    def _next_canary(self) -> float:
        return self._now + (self._config.canary_seconds or float("inf"))

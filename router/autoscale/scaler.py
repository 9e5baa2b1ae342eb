"""Follows the fleet, publishes each pool's wanted size, and sends workers to the other pool."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable

from prometheus_client import Gauge

from cluster_api.config import Config
from cluster_api.config.admission import AdmissionConfig
from cluster_api.proto.activity_pb2 import PoolSize
from cluster_api.proto.worker_pb2 import Command, Report
from cluster_api.steady_reports import SkippedSteps
from router.autoscale.demand import SIGNALS, DemandMeter, Intake, Reading, ScalingTargets, StepTally
from router.autoscale.roles import Pool, RoleBalancer, pick_mover
from router.autoscale.sizing import PoolSizer
from router.workers.fleet import Fleet, WorkerHandle

logger = logging.getLogger(__name__)

_TICK_SECONDS = 1.0

WANTED = Gauge("baton_wanted_workers", "The size that a pool should have", ["role"])
READY = Gauge("baton_ready_workers", "The size that a pool has", ["role"])
DEMAND = Gauge("baton_demand_workers", "A pool's load, in full workers", ["role", "signal"])


class Autoscaler:
    """Owns the demand meter, each pool's sizer and the role balancer.

    Called only on the router's event loop, by the fleet and the main loop's tick. It starts and
    stops no worker, and a wanted size stays within its pool's bounds. Sizes count a data-parallel
    group as one worker, as a launcher does.
    """

    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        now: float,
        note_event: Callable[[str], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`note_event` is told, in words, of each change to a wanted size."""
        targets = _targets_of(config.admission)
        self._note_event, self._num_arrived, self._num_refused = note_event, 0, 0
        settings = self._settings = config.autoscale
        self._fleet, self._targets, self._updated_at = fleet, targets, now
        self._bounds = {
            "prefill": (settings.min_prefill if config.prefill.count else 0, settings.max_prefill),
            "decode": (settings.min_decode, settings.max_decode),
        }
        self._sizers = {
            role: PoolSizer(settings, self._bounds[role], getattr(config, role).count, now)
            for role in SIGNALS
        }
        self._meter = DemandMeter(targets, settings.window_seconds)
        self._balancer = RoleBalancer(settings)
        self._steps: dict[str, StepTally] = defaultdict(StepTally)
        self._skipped: dict[str, SkippedSteps] = defaultdict(SkippedSteps)
        self._clock = clock
        self.sizes = [PoolSize(role=r, wanted=s.num_wanted) for r, s in self._sizers.items()]
        self._publish()
        fleet.add_watcher(self)

    def set_admission(self, config: AdmissionConfig) -> None:
        """Demand is measured afresh against new targets."""
        if (targets := _targets_of(config)) != self._targets:
            self._targets = targets
            self._meter = DemandMeter(targets, self._settings.window_seconds)

    def on_report(self, worker: WorkerHandle, report: Report) -> None:
        tally, target = self._steps[worker.id], self._targets.inter_token_seconds
        if skipped := self._skipped[worker.id].before(report, self._clock()):
            step, count = skipped
            tally.add(step, target, count)
        if report.HasField("step"):
            tally.add(report.step, target)

    def on_leave(self, worker: WorkerHandle) -> None:
        self._steps.pop(worker.id, None)
        self._skipped.pop(worker.id, None)

    def tick(self, now: float, num_arrived: int, num_refused: int, num_queued: int) -> None:
        """Call often. It acts once a second. Arrivals and refusals are counted from the start."""
        if now < self._updated_at + _TICK_SECONDS:
            return
        intake = Intake(
            num_arrived - self._num_arrived, num_refused - self._num_refused, num_queued
        )
        self._num_arrived, self._num_refused = num_arrived, num_refused
        self._update(now, intake)

    def _update(self, now: float, intake: Intake) -> None:
        seconds, self._updated_at = now - self._updated_at, now
        # A draining worker's streams are load that its pool still has to carry.
        workers = list(self._fleet.workers.values())
        ranks = Counter(map(_domain, workers))
        readings = [Reading(w.hello, w.load, self._steps[w.id], ranks[_domain(w)]) for w in workers]
        demands = self._meter.update(readings, seconds, intake)
        serving = self._fleet.serving()
        for size in self.sizes:
            size.ready = len({_domain(w) for w in serving if w.hello.role == size.role})
            size.demand, size.limited_by = demands[size.role]
            wanted = self._sizers[size.role].update(size.demand, size.ready, now)
            if wanted != size.wanted:
                self._note_event(f"the {size.role} pool wants {wanted}, not {size.wanted}")
            size.wanted = wanted
        self._publish()
        if self._settings.change_roles:
            pools = {s.role: Pool(s.ready, s.demand, self._bounds[s.role]) for s in self.sizes}
            if role := self._balancer.update(pools, now):
                self._move_one(serving, role)

    def _move_one(self, serving: list[WorkerHandle], role: str) -> None:
        if mover := pick_mover([worker.hello for worker in serving], role):
            logger.info("asking %r to become a %s worker", mover.worker_id, role)
            self._fleet.workers[mover.worker_id].send(Command(set_role=role))
        else:
            logger.warning("the %s pool is short, but no other worker has its engine profile", role)

    def _publish(self) -> None:
        for size in self.sizes:
            WANTED.labels(size.role).set(size.wanted)
            READY.labels(size.role).set(size.ready)
        for labels, average in self._meter.averages.items():
            DEMAND.labels(*labels).set(average)


def _domain(worker: WorkerHandle) -> str:
    return worker.hello.failure_domain or worker.id


def _targets_of(config: AdmissionConfig) -> ScalingTargets:
    given = config.model_dump(include=set(ScalingTargets._fields), exclude_none=True)
    return ScalingTargets(**given)

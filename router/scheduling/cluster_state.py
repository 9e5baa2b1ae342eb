"""What the router knows of the workers: their snapshots, speeds and loads."""

import logging
from collections.abc import Mapping
from operator import attrgetter

from cluster_api.config.admission import AdmissionConfig
from cluster_api.proto.generation_pb2 import ROUTE_LOCAL
from cluster_api.proto.rollout_pb2 import RolloutRecord
from cluster_api.proto.worker_pb2 import Command, Report
from router.cost.model import CostModel, layout_of
from router.placement import place
from router.prefix.history import PromptHistory
from router.prefix.index import POOL_PREFIX, Resumable, SnapshotIndex
from router.rollout.choice import choose_version
from router.scheduling.backlog import PendingPrefill
from router.scheduling.ticket import QueueEntry
from router.scheduling.types import PlacementRequest, Plan, WorkerView
from router.scheduling.worker_load import DecodeReservation, WorkerLoadTracker
from router.workers.fleet import Fleet, WorkerHandle

logger = logging.getLogger(__name__)

_NOTHING = Resumable(0, b"")
# A decode worker takes memory for a handoff this many steps before its prefill ends.
_RESERVE_STEPS = 2


class ClusterState:
    """Owns the snapshot index, the prompt history, the cost models and each worker's load tracker.

    Called only on the router's event loop, and changed only by the `Dispatcher`. A worker has a
    tracker from its first report until it leaves. The index holds nothing of a worker that has
    left, and nothing from before a gap in its reports.
    """

    def __init__(self, config: AdmissionConfig, fleet: Fleet) -> None:
        self._config, self._fleet = config, fleet
        self.index, self.history = SnapshotIndex(), PromptHistory()
        self.trackers: dict[WorkerHandle, WorkerLoadTracker] = {}
        self._models: dict[tuple[str, tuple[int, ...]], CostModel] = {}
        self._weights_of: dict[str, str] = {}
        """By group."""
        self.rollout = RolloutRecord()
        """A `RolloutKeeper` changes it in place."""

    def set_admission(self, config: AdmissionConfig) -> None:
        self._config = config

    def views(self) -> list[WorkerView]:
        """Of the workers that take new work."""
        trackers = map(self.trackers.get, self._fleet.serving())
        return [tracker.view for tracker in trackers if tracker]

    def costs(self, worker_id: str) -> dict[str, float]:
        """What it has learnt of a worker, under the names that the simulator reads."""
        worker = self._fleet.workers.get(worker_id)
        if worker is None or worker not in self.trackers:
            return {}
        view = self.trackers[worker].view
        sizes = "row_bytes", "state_bytes", "num_ranks", "max_running", "step_tokens"
        return {
            **{f"{name}_seconds": s * view.slowdown for name, s in view.speed._asdict().items()},
            "history_token_seconds": view.speed.history_token * view.slowdown,
            "pull_seconds": view.peer.pull,
            "pull_byte_seconds": view.peer.byte,
            "pool_seconds": view.pool.pull,
            "pool_byte_seconds": view.pool.byte,
            **{name: getattr(view, name) for name in sizes},
        }

    def on_report(self, worker: WorkerHandle, report: Report, now: float) -> WorkerLoadTracker:
        tracker = self.trackers.get(worker)
        if tracker is None:
            kind = worker.group, layout_of(worker.hello)
            model = self._models[kind] = self._models.get(kind) or CostModel(worker.hello)
            tracker = self.trackers[worker] = WorkerLoadTracker(
                worker.hello, worker.group, model, now
            )
            self._weights_of[worker.group] = worker.weights
            self._link_neighbours(worker)
        if report.HasField("hello"):
            tracker.describe(report.hello)
            self.index.forget(worker.id)
        elif report.sequence and report.sequence != tracker.sequence + 1:
            logger.warning("reports from %r were lost; asking for all its snapshots", worker.id)
            self.index.forget(worker.id)
            worker.send(Command(resync=True))
        tracker.sequence = report.sequence
        if report.evicted or report.stored:
            self.index.update(worker.id, report.evicted, report.stored)
        if report.unpooled or report.pooled:
            self.index.update(POOL_PREFIX + worker.group, report.unpooled, report.pooled)
        tracker.on_report(report, now)
        return tracker

    def on_leave(self, worker: WorkerHandle) -> None:
        self.index.forget(worker.id)
        if tracker := self.trackers.pop(worker, None):
            gone = tracker.view
            for view in (*gone.same_device, *gone.lockstep):
                view.same_device = [other for other in view.same_device if other is not gone]
                view.lockstep = [other for other in view.lockstep if other is not gone]

    def _link_neighbours(self, worker: WorkerHandle) -> None:
        """Link a new worker's view with those that share its GPUs or its data-parallel group."""
        view, domain = self.trackers[worker].view, worker.hello.failure_domain
        devices = set(worker.hello.devices)
        for other, tracker in self.trackers.items():
            if other is worker:
                continue
            if domain and domain == other.hello.failure_domain:
                view.lockstep = [*view.lockstep, tracker.view]
                tracker.view.lockstep = [*tracker.view.lockstep, view]
            elif devices and not devices.isdisjoint(other.hello.devices):
                view.same_device = [*view.same_device, tracker.view]
                tracker.view.same_device = [*tracker.view.same_device, view]

    def plan(
        self, entry: QueueEntry, num_queued: int, is_new: bool
    ) -> tuple[PlacementRequest, Plan | None]:
        """The best plan as things stand. A new prompt enters the history."""
        keys, request = entry.keys, entry.ticket.request
        if entry.looked_up_at != self.index.num_changes:
            entry.resumable, entry.looked_up_at = self.index.lookup(keys), self.index.num_changes
        resumable = entry.resumable
        if avoided := entry.ticket.avoided:
            resumable = {
                holder: each for holder, each in resumable.items() if holder not in avoided
            }
        if is_new:
            entry.seen = self.history.record(keys, max(resumable.values(), default=_NOTHING)[0])
        if entry.is_scored:
            placement = PlacementRequest(
                len(keys), entry.num_output_tokens, ROUTE_LOCAL, priority=request.priority
            )
        else:
            rows = dict.fromkeys(self.index.holders(entry.seen.key), entry.seen.num_tokens)
            on_host = self.index.find_on_host(resumable)
            size = len(keys), entry.num_output_tokens
            route = ROUTE_LOCAL if entry.ticket.is_suspect else request.route
            placement = PlacementRequest(
                *size, route, resumable, rows, num_queued, request.priority, on_host=on_host
            )
        views = self.views()
        if foreign_ids := entry.ticket.foreign_ids:
            views = [view for view in views if view.id not in foreign_ids]
        draining = [tracker.view for worker, tracker in self.trackers.items() if worker.is_draining]
        if reserved := self._fleet.reserved_ids:
            trial_id = entry.ticket.trial_id
            closed = {view.id for view in views} - {trial_id} if trial_id else reserved
            draining = [*draining, *(view for view in views if view.id in closed)]  # as sources
            views = [view for view in views if view.id not in closed]
        if views:
            views = self._keep_one_version(entry, views, entry.resumable)
        if avoided:
            others = [view for view in views if view.id not in avoided]
            if not any(view.role == "decode" for view in others):
                others += [view for view in views if view.role == "decode"]
            views = others or views
        return placement, place(views, placement, self._config, draining)

    def reserve(self, entry: QueueEntry, placement: PlacementRequest, plan: Plan) -> None:
        """Count a plan's work against its workers, and ask for states where prompts part."""
        workers, start, end = self._fleet.workers, plan.num_cached_tokens, placement.num_tokens
        first, decode = (
            self.trackers[workers[i]] for i in (plan.prefill or plan.decode, plan.decode)
        )
        is_long = end - start > _RESERVE_STEPS * first.view.step_tokens
        shared = placement.resumable.get(plan.decode, _NOTHING)
        stream = DecodeReservation(end, shared, is_long and first is not decode)
        entry.prefill, entry.stream = (
            (first, PendingPrefill(placement.priority, start, end)),
            (decode, stream),
        )
        first.begin_prefill(entry.prefill[1])
        decode.count_stream(stream, 1)
        decode.count_unstarted(stream, 1)
        if shared.num_tokens:
            decode.count_returning(-1)
        checkpoints = entry.ticket.request.checkpoints
        for branch in self.history.branches(entry.keys, start):
            if branch not in checkpoints:
                checkpoints.append(branch)
        entry.ticket.weights = workers[plan.decode].weights

    def reload_ahead(self, entry: QueueEntry, placement: PlacementRequest, plan: Plan) -> None:
        """For a request that is near the queue's head. Each worker is asked once."""
        for worker_id in (plan.source and plan.source.holder, plan.prefill, plan.decode):
            if worker_id and worker_id in placement.on_host and worker_id not in entry.reloading:
                entry.reloading += (worker_id,)
                command = Command(reload=placement.resumable[worker_id].key)
                self._fleet.workers[worker_id].send(command)

    def _keep_one_version(
        self, entry: QueueEntry, views: list[WorkerView], resumable: Mapping[str, Resumable]
    ) -> list[WorkerView]:
        weights_of, workers = self._weights_of, self._fleet.workers
        versions = {weights_of[group] for group in set(map(attrgetter("group"), views))}
        if len(versions) == 1:
            entry.ticket.version = versions.pop()
            return views
        num_history = entry.ticket.turn.num_history_tokens
        is_retried = any(each.num_tokens >= num_history for each in resumable.values())
        if is_retried and not entry.ticket.request.output_token_ids:
            # What its first try parked says nothing of a past, and hides the turn before.
            resumable = self.index.lookup(entry.keys, below=num_history)
        group_of = {holder: workers[holder].group for holder in resumable if holder in workers}
        version = choose_version(entry, views, weights_of, self.rollout, resumable, group_of)
        entry.ticket.version = version
        return [view for view in views if weights_of[view.group] == version]

"""From a request to its plan: the index, admission and placement, behind one object.

    submit --> held --> gathering --> queued <--> following --> placed --> prefilled --> finish
               | ^----------------------'|
               '-------------------------'--> refused

A request skips each wait that it has no reason for. Most go straight from `submit` to placed.
"""

import time
from collections.abc import Callable, Iterable
from functools import partial

from cluster_api.config import Config
from cluster_api.config.admission import AdmissionConfig
from cluster_api.keys import KnownSegments, PrefixKeys
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Command, Keep, Report
from router.scheduling import admission
from router.scheduling.cluster_state import ClusterState
from router.scheduling.fair_queue import FairQueue
from router.scheduling.overtaking import QueuePass
from router.scheduling.prefill_options import window_seconds
from router.scheduling.session_gate import SessionGate
from router.scheduling.shared_prefixes import SharedPrefills
from router.scheduling.ticket import QueueEntry, Ticket
from router.scheduling.types import PlacementRequest, Plan, WorkerView
from router.workers.fleet import Fleet, WorkerHandle

__all__ = ["Dispatcher", "Ticket"]

CallLater = Callable[[float, Callable[[], None]], object]

_TICK_SECONDS = 0.1
_MIN_GATHER_SECONDS, _MAX_GATHER_SECONDS = 0.004, 0.05
# A request is overtaken by shorter ones for this many times its own prefill time, and no longer.
_OVERTAKE_FACTOR = 4.0
_TIERS_FULL = "its caches are full of running sessions"


class Dispatcher:
    """Decides when each request starts, and with which plan.

    Owns the queue, the shared prefixes in flight and the `ClusterState`. Called only on the
    router's event loop, by request lifecycles, the fleet and its own timers; a ticket's callback
    may call it again. A ticket has at most one entry. Each `submit` ends in one callback or in
    `finish`, and all the load that an entry reserved is released when it closes.
    """

    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        clock: Callable[[], float] = time.monotonic,
        call_later: CallLater | None = None,
    ) -> None:
        """Without `call_later` nothing gathers, and only workers' reports mark the time."""
        self._config, self._fleet = config.admission, fleet
        self._clock, self._call_later = clock, call_later
        self.cluster = ClusterState(self._config, fleet)
        self._queue, self._shared = FairQueue(self._config.tenant_weights), SharedPrefills()
        self._wait_limit = admission.WaitLimit(self._config)
        self._gate = SessionGate(self._config, fleet)
        self._segments = KnownSegments()
        self._entries: dict[Ticket, QueueEntry] = {}
        self._unplaced: set[QueueEntry] = set()
        self._num_unplaced_tokens = 0
        self._mean_output_tokens = 256.0
        self._is_scheduling = self._has_timer = False
        self._next_tick_at = 0.0
        self.num_refused = 0
        """For load, since the start."""
        fleet.add_watcher(self)

    @property
    def survey(self) -> ClusterState:
        """The name of `cluster` in version 0.1."""
        return self.cluster

    @property
    def num_queued(self) -> int:
        return len(self._unplaced) + len(self._gate)

    @property
    def queued_seconds(self) -> float:
        """How long the cluster needs to take on everything that waits."""
        return sum(entry.drain_seconds for entry in self._queue)

    def set_admission(self, config: AdmissionConfig) -> None:
        """Requests keep their places, and tenants their accounts."""
        self._config, self._queue.weights = config, config.tenant_weights
        self._wait_limit = admission.WaitLimit(config)
        self.cluster.set_admission(config)
        self._gate.working_set.config = config
        self._schedule()

    def loads(self) -> list[WorkerView]:
        """Of the serving workers. They change in place: read them, and keep none."""
        return self.cluster.views()

    def submit(self, ticket: Ticket, keys: PrefixKeys | None = None) -> None:
        """Call again with the same ticket when a request must move."""
        self._close(ticket)
        request, now = ticket.request, self._clock()
        expected = round(self._mean_output_tokens)
        if request.sampling.HasField("max_tokens"):
            expected = min(expected, request.sampling.max_tokens - len(request.output_token_ids))
        keys = keys or PrefixKeys.of_request(request, self._segments)
        entry = QueueEntry(ticket, keys, now, max(1, expected))
        self._entries[ticket] = entry
        if ticket.session is None:
            self._gate.on_arrival(entry, now)
        placement, plan = self.cluster.plan(entry, len(self._queue), is_new=True)
        if plan is None:
            self._refuse(entry, admission.unplaceable(placement.num_tokens, self.loads()))
        elif ticket.is_admitted:
            self._start(entry, placement, plan)
        elif not self._hold(entry, placement, plan):
            self._admit(entry, placement, plan)
        self._schedule()

    def withdraw(self, ticket: Ticket) -> None:
        """It holds no worker for now, and will be submitted again."""
        self._close(ticket)
        self._schedule()

    def on_prefilled(self, ticket: Ticket) -> None:
        """Its remote prefill has ended."""
        if entry := self._entries.get(ticket):
            self._end_prefill(entry)
            self._schedule()

    def on_output(self, ticket: Ticket, output: pb.Output) -> None:
        """Its decode worker has answered."""
        entry = self._entries.get(ticket)
        if entry and output.HasField("reuse"):
            self._gate.on_first_token(entry, output.reuse.num_cached_tokens, self._clock())
        if entry and entry.is_timed and output.token_ids:
            entry.is_timed = False
            self._wait_limit.observe(self._clock() - entry.prefilled_at)
        if entry and entry.prefill and not output.finish:
            self.on_prefilled(ticket)

    def finish(self, ticket: Ticket) -> None:
        """It has ended, at whatever stage."""
        entry = self._entries.get(ticket)
        if entry and entry.stream:
            num_tokens = len(ticket.request.output_token_ids)
            extra = (num_tokens - entry.num_output_tokens) * self._config.output_token_cost
            self._queue.charge(entry.tenant, extra)
            if num_tokens:
                entry.stream[0].count_returning(1)
                self._mean_output_tokens += (num_tokens - self._mean_output_tokens) / 16
        self._close(ticket)
        self._schedule()

    def on_report(self, worker: WorkerHandle, report: Report) -> None:
        now = self._clock()
        if worker not in self.cluster.trackers:
            self._gate.working_set.forget_limit()
        self.cluster.on_report(worker, report, now)
        if not (self._unplaced or self._gate):
            return
        settled = [*(info.key for info in report.stored), *report.not_kept]
        released = [entry for key in settled for entry in self._shared.settle(key)]
        self._requeue(released)
        if now >= self._next_tick_at:
            self._tick()
        elif released or (report.step.num_chunks and self._is_nearly_idle(worker)):
            self._schedule()

    def on_leave(self, worker: WorkerHandle) -> None:
        self.cluster.on_leave(worker)
        self._schedule()

    def _is_nearly_idle(self, worker: WorkerHandle) -> bool:
        view = self.cluster.trackers[worker].view
        return view.backlog_seconds <= window_seconds(view, self._config)

    def _hold(self, entry: QueueEntry, placement: PlacementRequest, plan: Plan) -> bool:
        config, gate = self._config, self._gate
        if not gate.hold(entry, placement, plan, self._clock()):
            return False
        self._stop_waiting(entry)
        limit = self._wait_limit.seconds(plan, is_outnumbered=False)
        entry.deadline = entry.waiting_since + limit
        if (
            len(gate) > config.max_queued_requests
            or gate.num_held_tokens > config.max_queued_tokens
        ):
            self._refuse(entry, admission.overloaded(_TIERS_FULL, limit))
        self._requeue(())
        return True

    def _end_holds(self, now: float) -> None:
        for entry, may_enter in self._gate.take_due(now):
            placement, plan = self.cluster.plan(entry, len(self._queue), is_new=False)
            waited = now - entry.waiting_since
            if plan is None:
                self._refuse(entry, admission.unplaceable(placement.num_tokens, self.loads()))
            elif may_enter:
                self._gate.enter(entry, plan)
                if self._config.first_token_seconds is None:
                    entry.waiting_since = now  # or it would go before every running session
                self._admit(entry, placement, plan)
            else:
                self._refuse(entry, admission.overloaded(_TIERS_FULL, 2 * waited))

    def _admit(self, entry: QueueEntry, placement: PlacementRequest, plan: Plan) -> None:
        config = self._config
        gather = min(_MAX_GATHER_SECONDS, config.gather_share * plan.compute_seconds)
        is_cold = entry.seen.num_tokens == plan.num_cached_tokens == 0 and not entry.is_scored
        gathers = is_cold and gather >= _MIN_GATHER_SECONDS and plan.can_start and not self._queue
        entry.compute_seconds = plan.compute_seconds
        entry.due_at = entry.waiting_since + _OVERTAKE_FACTOR * plan.compute_seconds
        entry.is_outnumbered = self._queue.note_arrival(entry.tenant)
        self._unplaced.add(entry)
        self._num_unplaced_tokens += len(entry.keys)
        if gathers and self._call_later:
            self._call_later(gather, partial(self._end_gathering, entry))
            return
        if self._queue or not self._try_start(entry, placement, plan):
            limit = self._wait_limit.seconds(plan, entry.is_outnumbered)
            entry.deadline = entry.waiting_since + limit
            entry.drain_seconds = admission.drain_seconds(
                plan, placement.num_output_tokens, self.loads()
            )
            self._requeue([entry])
            self._schedule()
            is_foreseen = plan.is_measured and entry in self._queue
            wait = self._queue.seconds_ahead(entry) + plan.wait_seconds if is_foreseen else 0
            if wait > limit:
                why = f"this request would wait {wait:.1f} s, and may wait {limit:.1f} s"
                self._refuse(entry, admission.overloaded(why, wait))
        while entry in self._unplaced and (
            len(self._unplaced) > config.max_queued_requests
            or self._num_unplaced_tokens > config.max_queued_tokens
        ):
            last = self._queue.last() if entry in self._queue else entry
            self._refuse(last, admission.overloaded("the queue is full", self.queued_seconds))

    def _end_gathering(self, entry: QueueEntry) -> None:
        if entry in self._unplaced:
            self._requeue([entry])
            self._schedule()

    def _try_start(self, entry: QueueEntry, placement: PlacementRequest, plan: Plan | None) -> bool:
        """Start, refuse or hold it, or have it follow another. False if it stays in the queue."""
        if plan is None:
            self._refuse(entry, admission.unplaceable(placement.num_tokens, self.loads()))
            return True
        entry.compute_seconds = plan.compute_seconds
        if self._hold(entry, placement, plan) or self._follow(entry, plan):
            return True
        limit = self._wait_limit.seconds(plan, entry.is_outnumbered)
        entry.deadline = entry.waiting_since + limit
        wait = self._clock() - entry.waiting_since + plan.wait_seconds * plan.is_measured
        if plan.can_start and wait > limit:
            why = f"this request would wait {wait:.1f} s, and may wait {limit:.1f} s"
            self._refuse(entry, admission.overloaded(why, wait))
        elif plan.can_start:
            self._start(entry, placement, plan)
        else:
            self.cluster.reload_ahead(entry, placement, plan)
        return plan.can_start

    def _follow(self, entry: QueueEntry, plan: Plan) -> bool:
        shared = None if entry.is_scored else self._shared.find(entry, plan.num_cached_tokens)
        if shared is None or self.cluster.index.holders(shared.key):
            return False
        leader, point, key = shared
        worker = self._fleet.workers.get(leader.worker_id)
        # The leader gets there at the latest by the end of its prefill.
        num_left = len(leader.entry.keys) - leader.num_passed_tokens
        wait = (leader.entry.prefilled_at - self._clock()) * (point - leader.num_passed_tokens)
        if worker is None or wait / num_left > 4 * plan.first_token_seconds + _TICK_SECONDS:
            return False
        if point not in leader.cuts:
            leader.cuts.add(point)
            worker.send(Command(keep=Keep(key=key, num_tokens=point)))
        self._queue.discard(entry)
        self._shared.follow(entry, shared)
        entry.deadline = float("inf")
        return True

    def _start(self, entry: QueueEntry, placement: PlacementRequest, plan: Plan) -> None:
        self._stop_waiting(entry)
        if entry.ticket.weights is None:
            output = entry.num_output_tokens * self._config.output_token_cost
            self._queue.charge(entry.tenant, placement.num_tokens - plan.num_cached_tokens + output)
        self.cluster.reserve(entry, placement, plan)
        self._gate.on_start(entry, plan)
        entry.prefilled_at = self._clock() + plan.first_token_seconds
        entry.is_timed = plan.is_measured
        self._shared.lead(entry, plan.prefill or plan.decode, plan.num_cached_tokens)
        entry.ticket.on_plan(plan)

    def _refuse(self, entry: QueueEntry, error: pb.Error) -> None:
        self.num_refused += error.code == pb.Error.OVERLOADED
        self._close(entry.ticket)
        entry.ticket.on_refusal(error)

    def _schedule(self) -> None:
        """Callbacks may come back here; the loop that is running sees what they changed."""
        if self._is_scheduling or not self._queue:
            return
        self._is_scheduling, walk = True, QueuePass()
        try:
            while entry := walk.next_to_try(self._queue):
                placement, plan = self.cluster.plan(entry, len(self._queue) - 1, is_new=False)
                if not self._try_start(entry, placement, plan):
                    walk.leave(entry, has_room=plan is None or plan.has_room)
                elif entry.stream:
                    walk.note_start(entry)
        finally:
            self._is_scheduling = False

    def _tick(self) -> None:
        now = self._clock()
        self._next_tick_at = now + _TICK_SECONDS
        for entry in [entry for entry in self._queue if entry.deadline < now]:
            if entry in self._queue:
                waited = now - entry.waiting_since
                self._refuse(entry, admission.overloaded(f"no room in {waited:.1f} s", waited))
        self._end_holds(now)
        self._schedule()

    def _on_timer(self) -> None:
        self._has_timer = False
        self._tick()
        self._requeue(())

    def _requeue(self, entries: Iterable[QueueEntry]) -> None:
        for entry in entries:
            # Waiting for a shared prefix took the place of computing it, and is not queueing.
            entry.waiting_since = self._clock()
            self._queue.add(entry)
        if (self._queue or self._gate) and self._call_later and not self._has_timer:
            self._has_timer = True
            self._call_later(_TICK_SECONDS, self._on_timer)

    def _stop_waiting(self, entry: QueueEntry) -> None:
        if entry in self._unplaced:
            self._unplaced.remove(entry)
            self._num_unplaced_tokens -= len(entry.keys)
            self._queue.discard(entry)

    def _end_prefill(self, entry: QueueEntry) -> None:
        if entry.prefill and entry.stream:
            (first, work), (decode, stream) = entry.prefill, entry.stream
            first.end_prefill(work)
            decode.count_unstarted(stream, -1)
            entry.prefill = None
        self._requeue(self._shared.remove(entry))

    def _close(self, ticket: Ticket) -> None:
        if entry := self._entries.pop(ticket, None):
            self._stop_waiting(entry)
            self._gate.on_close(entry, self._clock())
            self._end_prefill(entry)
            if entry.stream:
                tracker, stream = entry.stream
                tracker.count_stream(stream, -1)

"""The wait in front of the queue, for sessions that the tiers have no room for."""

from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import Gauge

from cluster_api.config.admission import AdmissionConfig
from router.scheduling.sessions import SessionTable, ends_earlier_turn
from router.scheduling.ticket import QueueEntry
from router.scheduling.types import PlacementRequest, Plan
from router.scheduling.working_set import WorkingSet
from router.workers.fleet import Fleet

# A worker whose tiers are emptier than this evicts nothing. It is new, or was purged.
_FULL_SHARE = 0.5
# Overdue sessions go in without room, but take at most this share of the time for prefill.
_OVERDUE_SHARE = 0.1

HELD = Gauge("baton_held_requests", "Requests that wait for room in the tiers")


class _Cost(NamedTuple):
    """Of letting a session in."""

    num_bytes: int
    compute_seconds: float


class SessionGate:
    """Owns the session table, the working set and the held requests. Called by the `Dispatcher`.

    A request that can resume its own session is never held, and no request is until sessions in
    play have lost their snapshots. An entry is never both held and in play.
    """

    def __init__(self, config: AdmissionConfig, fleet: Fleet) -> None:
        self._fleet, self._table, self.working_set = fleet, SessionTable(), WorkingSet(config)
        self._held: dict[QueueEntry, _Cost] = {}
        self._next_overdue_at = float("-inf")
        self.num_held_tokens = 0

    def __len__(self) -> int:
        return len(self._held)

    def on_arrival(self, entry: QueueEntry, now: float) -> None:
        turn = entry.ticket.turn = self._table.identify(entry.ticket.request, entry.keys)
        self.working_set.expire(now)
        if turn.session and turn.session.ended_at is not None:
            self.working_set.note_return(turn.session, now)
            entry.is_expected_warm = turn.session in self.working_set and not entry.is_scored

    def hold(self, entry: QueueEntry, placement: PlacementRequest, plan: Plan, now: float) -> bool:
        """Whether it must wait. If so, `take_due` gives it back.

        Ask with each new plan: a snapshot can be evicted while its request queues.
        """
        longest = max((each.num_tokens for each in placement.resumable.values()), default=0)
        if entry.is_expected_warm and _is_cold(entry, longest):
            self._note_resume(entry, longest, now)
            self._leave(entry, now)
            if entry.ticket.turn.session:
                self.working_set.retire(entry.ticket.turn.session)
        if entry.is_in_play or entry.is_scored:
            return False
        if not self._continues(entry, longest):
            if not self.working_set.is_limited(now):
                return False  # it takes its place when it starts, and may yet be held
            cost = _Cost(self._count_bytes(entry, plan), plan.compute_seconds)
            if self._is_full(plan.decode) and not self._has_room(entry, cost, now):
                self._held[entry] = cost
                self.num_held_tokens += len(entry.keys)
                HELD.set(len(self._held))
                return True
        self.enter(entry, plan)
        return False

    def take_due(self, now: float) -> Iterator[tuple[QueueEntry, bool]]:
        """Held requests, each with whether it may go in. The others have passed their deadline.

        Have one `enter` before asking for the next, or all would find the same room.
        """
        self.working_set.expire(now)
        blocked = set[str]()
        for entry in sorted(self._held, key=_rank):
            if (cost := self._held.get(entry)) is None:
                continue
            may_enter = entry.tenant not in blocked and (
                self._has_room(entry, cost, now) or self._takes_overdue_turn(entry, cost, now)
            )
            if may_enter or now >= entry.deadline:
                self._release(entry)
                yield entry, may_enter
            else:
                blocked.add(entry.tenant)

    def enter(self, entry: QueueEntry, plan: Plan) -> None:
        """It takes its session's place in the working set."""
        ticket = entry.ticket
        if entry.is_in_play:
            return
        if ticket.session is None:
            ticket.session = self._table.record(ticket.request, entry.keys, ticket.turn)
        size = self._count_bytes(entry, plan), len(entry.keys)
        self.working_set.begin_turn(ticket.session, entry.tenant, *size)
        entry.is_in_play, ticket.session.began_at = True, entry.waiting_since

    def on_start(self, entry: QueueEntry, plan: Plan) -> None:
        self.enter(entry, plan)
        if session := entry.ticket.session:
            entry.is_expected_warm &= session.weights == entry.ticket.weights
            session.weights, session.decode_id = entry.ticket.weights, plan.decode

    def on_first_token(self, entry: QueueEntry, num_cached_tokens: int, now: float) -> None:
        """The index hears late of the pool's evictions, so some losses show only here."""
        if entry.is_expected_warm:
            self._note_resume(entry, num_cached_tokens, now)

    def on_close(self, entry: QueueEntry, now: float) -> None:
        self._release(entry)
        if entry.is_in_play and (session := entry.ticket.session):
            self._leave(entry, now)
            if entry.ticket.request.output_token_ids:
                session.ended_at = now
            elif not entry.is_expected_warm:
                self.working_set.retire(session)  # refused, or cancelled before it had a snapshot

    def _continues(self, entry: QueueEntry, num_resumable_tokens: int) -> bool:
        """Whether its session has a place already."""
        request, turn = entry.ticket.request, entry.ticket.turn
        if turn.session:
            return not _is_cold(entry, num_resumable_tokens)
        # Its earlier turns may have gone through another router.
        is_own = ends_earlier_turn(request, turn, num_resumable_tokens)
        is_warm = is_own and 2 * num_resumable_tokens > len(entry.keys)
        return is_warm or turn.predecessor in self.working_set

    def _has_room(self, entry: QueueEntry, cost: _Cost, now: float) -> bool:
        return self.working_set.has_room(entry.tenant, cost.num_bytes, len(entry.keys), now)

    def _takes_overdue_turn(self, entry: QueueEntry, cost: _Cost, now: float) -> bool:
        overdue_at = entry.waiting_since + self.working_set.config.session_wait_seconds
        if now < max(overdue_at, self._next_overdue_at):
            return False
        roles = [worker.hello.role for worker in self._fleet.serving()]
        num_workers = roles.count("prefill") or len(roles) or 1
        self._next_overdue_at = now + cost.compute_seconds / (_OVERDUE_SHARE * num_workers)
        return True

    def _leave(self, entry: QueueEntry, now: float) -> None:
        if entry.is_in_play and entry.ticket.session:
            self.working_set.end_turn(entry.ticket.session, now)
        entry.is_in_play = False

    def _note_resume(self, entry: QueueEntry, num_tokens: int, now: float) -> None:
        """A snapshot that went with its worker, or in a purge, says nothing of the tiers' size."""
        entry.is_expected_warm, session = False, entry.ticket.turn.session
        if not _is_cold(entry, num_tokens):
            self.working_set.note_resume()
        elif session and self._is_full(session.decode_id):
            self.working_set.note_loss(now)

    def _is_full(self, worker_id: str) -> bool:
        if (worker := self._fleet.workers.get(worker_id)) is None:
            return False
        load = worker.load
        held = load.used_bytes + load.parked_bytes + load.host_used_bytes
        return held > _FULL_SHARE * (load.capacity_bytes + load.host_capacity_bytes)

    def _count_bytes(self, entry: QueueEntry, plan: Plan) -> int:
        hello = self._fleet.workers[plan.decode].hello
        return len(entry.keys) * hello.row_bytes_per_token + hello.state_bytes

    def _release(self, entry: QueueEntry) -> None:
        if self._held.pop(entry, None) is not None:
            self.num_held_tokens -= len(entry.keys)
            HELD.set(len(self._held))


def _is_cold(entry: QueueEntry, num_resumable_tokens: int) -> bool:
    """Whether under half of its session's history can be resumed."""
    return 2 * num_resumable_tokens < entry.ticket.turn.num_known_tokens


def _rank(entry: QueueEntry) -> tuple[int, float]:
    return entry.ticket.request.priority, entry.waiting_since

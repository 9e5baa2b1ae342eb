"""The wait in front of the queue, for sessions that the tiers have no room for."""

from collections.abc import Iterator

from prometheus_client import Gauge

from cluster_api.config.admission import AdmissionConfig
from cluster_api.keys import PrefixKeys
from router.scheduling.sessions import SessionTable, ends_earlier_turn
from router.scheduling.ticket import QueueEntry, Ticket
from router.scheduling.types import PlacementRequest, Plan
from router.scheduling.working_set import WorkingSet
from router.workers.fleet import Fleet

# A cache that is emptier than this evicts nothing. It may have been purged, or be new.
_FULL_SHARE = 0.5

HELD = Gauge("baton_held_requests", "Requests that wait for room in the tiers")


class SessionGate:
    """Owns the session table, the working set and the held requests. Called by the `Dispatcher`.

    A request that can resume its own session is never held. Each `on_admit` is followed by one
    `on_close`.
    """

    def __init__(self, config: AdmissionConfig, fleet: Fleet) -> None:
        self._fleet, self._table, self.working_set = fleet, SessionTable(), WorkingSet(config)
        self._held: dict[QueueEntry, int] = {}
        """With the bytes that each would add."""
        self.num_held_tokens = 0

    def __len__(self) -> int:
        return len(self._held)

    def on_arrival(self, ticket: Ticket, keys: PrefixKeys, now: float) -> None:
        ticket.turn = self._table.identify(ticket.request, keys)
        if ticket.turn.session:
            self.working_set.note_return(ticket.turn.session, now)
        self.working_set.expire(now)

    def hold(self, entry: QueueEntry, placement: PlacementRequest, plan: Plan, now: float) -> bool:
        """Whether it must wait. If so, `take_due` gives it back."""
        request, turn = entry.ticket.request, entry.ticket.turn
        longest = max((each.num_tokens for each in placement.resumable.values()), default=0)
        if entry.is_scored or turn.predecessor in self.working_set:
            return False
        if turn.session and not self._check_loss(entry, longest, now):
            if not _is_cold(entry, longest):
                return False
        elif ends_earlier_turn(request, turn, longest) and 2 * longest > len(entry.keys):
            return False  # its earlier turns went through another router
        num_bytes = self._count_bytes(entry, plan.decode)
        has_room = self.working_set.has_room(entry.tenant, num_bytes, len(entry.keys), now)
        if has_room or not self._is_full(plan.decode):
            return False
        self._held[entry] = num_bytes
        self.num_held_tokens += len(entry.keys)
        HELD.set(len(self._held))
        return True

    def take_due(self, now: float) -> Iterator[tuple[QueueEntry, bool]]:
        """Held requests, each with whether it found room. Start one before asking for the next."""
        self.working_set.expire(now)
        blocked = set[str]()
        for entry in sorted(self._held, key=_rank):
            if (num_bytes := self._held.get(entry)) is None:
                continue
            size = num_bytes, len(entry.keys)
            is_next = entry.tenant not in blocked
            has_room = is_next and self.working_set.has_room(entry.tenant, *size, now)
            if has_room or now >= entry.deadline:
                self._release(entry)
                yield entry, has_room
            else:
                blocked.add(entry.tenant)

    def on_admit(self, entry: QueueEntry, plan: Plan) -> None:
        """It takes its place now, or all that queue with it would find the same room."""
        ticket = entry.ticket
        if ticket.session is None:
            ticket.session = self._table.record(ticket.request, entry.keys, ticket.turn)
            if ticket.turn.predecessor:
                self.working_set.retire(ticket.turn.predecessor)
        size = self._count_bytes(entry, plan.decode), len(entry.keys)
        self.working_set.begin_turn(ticket.session, entry.tenant, *size)
        entry.is_in_play = True

    def on_start(self, entry: QueueEntry, plan: Plan) -> None:
        if session := entry.ticket.session:
            session.weights, session.decode_id = entry.ticket.weights, plan.decode

    def on_first_token(self, entry: QueueEntry, num_cached_tokens: int, now: float) -> None:
        """The pool evicts unseen, so some losses show only here."""
        if entry.is_expected_warm and _is_cold(entry, num_cached_tokens) and entry.ticket.session:
            self.working_set.note_loss(entry.ticket.session, now)
        entry.is_expected_warm = False

    def on_close(self, entry: QueueEntry, now: float) -> None:
        self._release(entry)
        if entry.is_in_play and (session := entry.ticket.session):
            self.working_set.end_turn(session, now)
            if entry.ticket.request.output_token_ids:
                session.ended_at = now
            else:
                self.working_set.retire(session)  # refused, or cancelled before it had a snapshot

    def _check_loss(self, entry: QueueEntry, num_resumable_tokens: int, now: float) -> bool:
        """Whether its session was in play, and eviction has taken its snapshot."""
        session = entry.ticket.turn.session
        if session is None or session.ended_at is None or session not in self.working_set:
            return False
        if not self._is_full(session.decode_id):
            return False
        if not _is_cold(entry, num_resumable_tokens):
            entry.is_expected_warm = session.weights == entry.ticket.version
            return False
        self.working_set.note_loss(session, now)
        return True

    def _is_full(self, worker_id: str) -> bool:
        if (worker := self._fleet.workers.get(worker_id)) is None:
            return False
        load = worker.load
        return load.used_bytes + load.parked_bytes > _FULL_SHARE * load.capacity_bytes

    def _count_bytes(self, entry: QueueEntry, worker_id: str) -> int:
        hello = self._fleet.workers[worker_id].hello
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

"""The order of waiting requests: by priority, then by tenants' shares, then short first."""

import heapq
from bisect import bisect_left, insort
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from itertools import count

from router.scheduling.ticket import QueueEntry

_Slot = tuple[int, float, int, QueueEntry]

_NUM_RECENT = 256
_FLOOD_FACTOR = 3


class FairQueue:
    """Each tenant has an account of the tokens it has cost. The lowest account goes next.

    Owns the order of the queued entries, and the accounts. Called only by the `Dispatcher`. Each
    tenant's lane is sorted and never empty, and an entry is in at most one lane.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        self.weights = weights
        self._lanes: dict[str, list[_Slot]] = {}
        self._slots: dict[QueueEntry, _Slot] = {}
        self._accounts: defaultdict[str, float] = defaultdict(float)
        self._floor = 0.0
        self._recent: deque[str] = deque(maxlen=_NUM_RECENT)
        self._numbers = count()

    def __len__(self) -> int:
        return len(self._slots)

    def __contains__(self, entry: QueueEntry) -> bool:
        return entry in self._slots

    def __iter__(self) -> Iterator[QueueEntry]:
        """In order, as long as nobody is charged."""

        def ranked(tenant: str) -> Iterator[tuple[int, float, float, int, QueueEntry]]:
            account = self._accounts[tenant]
            return ((slot[0], account, *slot[1:]) for slot in self._lanes[tenant])

        return (row[-1] for row in heapq.merge(*map(ranked, self._lanes)))

    def add(self, entry: QueueEntry) -> None:
        tenant = entry.tenant
        if tenant not in self._lanes:
            # A tenant saves up nothing while it is away.
            self._accounts[tenant] = max(self._accounts[tenant], self._floor)
        slot = entry.ticket.request.priority, entry.due_at, next(self._numbers), entry
        self._slots[entry] = slot
        insort(self._lanes.setdefault(tenant, []), slot)

    def discard(self, entry: QueueEntry) -> None:
        if slot := self._slots.pop(entry, None):
            lane = self._lanes[entry.tenant]
            del lane[bisect_left(lane, slot[:3])]
            if not lane:
                del self._lanes[entry.tenant]

    def charge(self, tenant: str, num_tokens: float) -> None:
        """A negative charge returns what an estimate took too much."""
        if num_tokens > 0:
            lowest = min(self._accounts[name] for name in (tenant, *self._lanes))
            self._floor = max(self._floor, lowest)
        self._accounts[tenant] += num_tokens / self._weight(tenant)

    def note_arrival(self, tenant: str) -> bool:
        """Returns whether another tenant has lately asked far more often, for its weight."""
        self._recent.append(tenant)
        rates = {name: n / self._weight(name) for name, n in Counter(self._recent).items()}
        return _FLOOD_FACTOR * rates[tenant] < max(rates.values())

    def seconds_ahead(self, entry: QueueEntry) -> float:
        """How long the requests that go before this one will take."""
        slot, own = self._slots[entry], self._lanes[entry.tenant]
        before = own[: bisect_left(own, slot[:3])]
        total = sum(other[3].drain_seconds for other in before)
        peers = sum(other[3].drain_seconds for other in before if other[0] == slot[0])
        for tenant, lane in self._lanes.items():
            if lane is not own:
                share = peers * self._weight(tenant) / self._weight(entry.tenant)
                total += sum(other[3].drain_seconds for other in lane if other[0] < slot[0])
                total += min(share, sum(o[3].drain_seconds for o in lane if o[0] == slot[0]))
        return total

    def last(self) -> QueueEntry:
        """The one to drop when there are too many: of the longest lane, at the last priority."""
        lanes = self._lanes
        tenant = max(lanes, key=lambda t: (lanes[t][-1][0], len(lanes[t]) / self._weight(t)))
        return lanes[tenant][-1][3]

    def _weight(self, tenant: str) -> float:
        return self.weights.get(tenant, 1.0)

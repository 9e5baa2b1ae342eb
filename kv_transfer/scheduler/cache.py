"""The snapshots parked on one worker.

This replaces vLLM's prefix cache, which hits only at multiples of a match unit and cannot keep a
state at the last token of an answer. A parked snapshot holds no reference in vLLM: its blocks
count as free, and it is evicted when the allocator wants one of them.
"""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, repeat

from cluster_api.keys import CHUNK_TOKENS, PrefixKeys
from cluster_api.proto.worker_pb2 import SnapshotInfo
from kv_transfer.messages import BlockIds
from kv_transfer.scheduler.prefixes import ChainIndex, PrefixIndex
from kv_transfer.scheduler.retention import Reason, log_worth

_MAX_GHOSTS = 1 << 14
# More than any reading of the clock, or any worth.
_LATER = 1 << 48
EvictionRank = tuple[bool, float]


@dataclass(eq=False)
class Snapshot:
    key: bytes
    num_tokens: int
    chain: list[bytes]
    """The keys of its whole chunks."""
    blocks: BlockIds
    reason: Reason
    keys: PrefixKeys = field(repr=False)
    """Of its tokens, and perhaps of later ones."""
    num_uses: int = 0
    inherited_chance: float = 0.0
    """Of the evicted snapshots that extended it, whose requests would now resume here."""
    is_superseded: bool = False
    used_at: float = 0
    """By the cache's clock."""
    parent: "Snapshot | None" = field(default=None, repr=False)
    """Where a request would resume without this one."""
    children: "set[Snapshot]" = field(default_factory=set, repr=False)
    rank: EvictionRank = (False, 0.0)

    @property
    def chance(self) -> float:
        """That a request resumes just here, roughly. A turn's first use foretells no other."""
        num_returns = max(1, self.num_uses) if self.reason.is_of_one_turn else 1 + self.num_uses
        return max(self.reason.chance * num_returns, self.inherited_chance)

    def block_ids(self) -> Iterator[int]:
        return chain.from_iterable(self.blocks)

    def added_block_ids(self) -> Iterator[int]:
        """Those that its parent does not have."""
        for ids, older in zip(
            self.blocks, self.parent.blocks if self.parent else repeat([]), strict=False
        ):
            start = min(len(ids), len(older))
            while start and ids[start - 1] != older[start - 1]:
                start -= 1
            yield from ids[start:]

    def info(self, is_on_host: bool = False) -> SnapshotInfo:
        return SnapshotInfo(
            key=self.key, anchor=self.chain[-1], num_tokens=self.num_tokens, is_on_host=is_on_host
        )


@dataclass(frozen=True)
class Match:
    resumable: Snapshot | None = None
    """The longest snapshot that is a prefix of the tokens."""
    rows: Snapshot | None = None
    """The snapshot that shares most rows with them, wherever its own state is."""
    num_rows: int = 0
    num_evicted_tokens: int = 0
    """The length of the longest prefix that was parked here once, and is no more."""

    @property
    def num_resumable_tokens(self) -> int:
        return self.resumable.num_tokens if self.resumable else 0


class SnapshotCache:
    """Owns the parked snapshots and the order in which they go. For the engine's thread only.

    A block is held while any snapshot has it, and `on_unparked` hears once when that ends.
    """

    def __init__(
        self,
        on_unparked: Callable[[int], None],
        half_life: float,
        clock: Callable[[], float] | None = None,
    ) -> None:
        """`on_unparked` gets each block that the last snapshot in it has left.

        An unused snapshot's worth halves in `half_life`, by `clock` or else in blocks parked.
        """
        self._on_unparked, self._half_life = on_unparked, half_life
        self._num_blocks_parked = self.num_changes = 0
        self._clock = clock or (lambda: self._num_blocks_parked)
        self._snapshots, self._chains = PrefixIndex[Snapshot](), ChainIndex[Snapshot]()
        self._ghosts = PrefixIndex[int]()
        self._num_holders: Counter[int] = Counter()
        self._victims: list[tuple[EvictionRank, bytes]] = []
        """A heap. An entry counts only while it has its snapshot's rank."""
        self._stored: dict[bytes, Snapshot] = {}
        self._evicted: list[bytes] = []
        self._expendable: set[Snapshot] = set()
        self.awaited: set[Snapshot] = set()

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(self._snapshots.values.values())

    def get(self, key: bytes) -> Snapshot | None:
        return self._snapshots.values.get(key)

    def holds(self, block_id: int) -> bool:
        return block_id in self._num_holders

    def match(self, keys: PrefixKeys, max_tokens: int) -> Match:
        resumable = next(self._snapshots.prefixes_of(keys, max_tokens), None)
        rows, num_rows = self._chains.closest(keys.chain)
        if resumable and resumable.num_tokens >= num_rows:
            rows, num_rows = resumable, resumable.num_tokens
        num_evicted = next(self._ghosts.prefixes_of(keys, max_tokens), 0)
        return Match(resumable, rows, min(num_rows, max_tokens), num_evicted)

    def park(self, keys: PrefixKeys, num_tokens: int, blocks: BlockIds, reason: Reason) -> Snapshot:
        """The blocks must be in use now, and never be written below `num_tokens` again."""
        key, chunks = keys.at(num_tokens), keys.chain[: num_tokens // CHUNK_TOKENS + 1]
        if known := self.get(key):
            return known
        snapshot = self._stored[key] = Snapshot(key, num_tokens, chunks, blocks, reason, keys)
        self.num_changes += 1
        self._link(snapshot)
        self._snapshots.add(key, chunks[-1], num_tokens, snapshot)
        self._chains.add(chunks, key, snapshot)
        self._ghosts.discard(key)
        num_held = len(self._num_holders)
        self._num_holders.update(snapshot.block_ids())
        self._num_blocks_parked += len(self._num_holders) - num_held
        snapshot.used_at = self._clock()
        self._rank_again([snapshot, *snapshot.children])
        return snapshot

    def use(self, snapshot: Snapshot) -> None:
        """A request resumes from it, here or on a peer."""
        snapshot.num_uses += 1
        self.refresh(snapshot)

    def learn_from(self, twin: Snapshot) -> None:
        """Its copy here, if any, takes on what another tier knows of its chance."""
        if (own := self.get(twin.key)) and (
            own.num_uses < twin.num_uses or own.chance < twin.chance
        ):
            own.num_uses = max(own.num_uses, twin.num_uses)
            own.inherited_chance = max(own.inherited_chance, twin.inherited_chance)
            self._enqueue(own)

    def refresh(self, snapshot: Snapshot) -> None:
        """It is wanted now."""
        self._expendable.discard(snapshot)
        self.num_changes += 1
        snapshot.used_at, snapshot.is_superseded = self._clock(), False
        self._enqueue(snapshot)

    def supersede(self, keys: PrefixKeys, num_tokens: int) -> None:
        """A session has moved on: its turns' states up to `num_tokens` are the first to go.

        A state from which two requests have resumed is where sessions branch, and is spared.
        """
        for snapshot in self._snapshots.prefixes_of(keys, num_tokens):
            is_spent = snapshot.reason.is_of_one_turn and snapshot.num_uses < 2
            if is_spent and not (snapshot.is_superseded or snapshot in self.awaited):
                snapshot.is_superseded = True
                self._enqueue(snapshot)
            elif snapshot.inherited_chance:  # the session has a later state again
                snapshot.inherited_chance = 0.0
                self._enqueue(snapshot)

    def evict_one(self, idle_blocks: Container[int], max_worth: float = math.inf) -> bool:
        """Evict the least valuable snapshot that has a block which nothing is using.

        False if, at its age, it is worth more than a new one whose `log_worth` is `max_worth`.
        """
        busy = []
        while True:
            rank, key = entry = heapq.heappop(self._victims)
            snapshot = self.get(key)
            if snapshot is None or snapshot.rank != rank:
                continue
            if not any(map(idle_blocks.__contains__, snapshot.block_ids())):
                busy.append(entry)
                continue
            # Its worth has risen if its parent went, or if a child now shares its rows.
            snapshot.rank = self._rank(snapshot)
            if snapshot.rank <= rank:
                break
            heapq.heappush(self._victims, (snapshot.rank, key))
        for entry in busy:
            heapq.heappush(self._victims, entry)
        if snapshot.rank > (True, max_worth + self._clock() / self._half_life):
            self._enqueue(snapshot)
            return False
        is_lost = not (snapshot.is_superseded or snapshot in self._expendable)
        if is_lost and (parent := snapshot.parent):
            parent.inherited_chance = max(parent.inherited_chance, snapshot.chance)
        self.evict(snapshot)
        return True

    def find_coldest(self, num_blocks: int, idle_blocks: Container[int]) -> list[Snapshot]:
        """The sessions that have been idle longest, as many as would free so many blocks.

        A snapshot comes after all that extend it, since its rows stay for as long as they do.
        There is none if superseded snapshots would free that many, since those go first.
        """
        found: list[Snapshot] = []
        if num_blocks <= 0 or num_blocks <= self._count_superseded_blocks(idle_blocks):
            return found
        num_children: Counter[Snapshot] = Counter()
        num_descendants: Counter[Snapshot] = Counter()
        num_gone: Counter[int] = Counter()
        leaves = sorted((each for each in self if not each.children), key=lambda s: s.used_at)
        for leaf in leaves:
            is_in_use = not all(map(idle_blocks.__contains__, (ids[-1] for ids in leaf.blocks)))
            if is_in_use or leaf.is_superseded:
                continue
            snapshot: Snapshot | None = leaf
            while snapshot and num_children[snapshot] == len(snapshot.children):
                found.append(snapshot)
                # Its pages are taken to be its descendants' too, so that each is visited once.
                num_sharers = 1 + num_descendants[snapshot]
                for block in filter(idle_blocks.__contains__, snapshot.added_block_ids()):
                    num_left = self._num_holders[block] - num_gone[block]
                    num_blocks -= 0 < num_left <= num_sharers
                    num_gone[block] += num_sharers
                if snapshot := snapshot.parent:
                    num_children[snapshot] += 1
                    num_descendants[snapshot] += num_sharers
            if num_blocks <= 0:
                break
        return found

    def find_running(self, idle_blocks: Container[int]) -> list[Snapshot]:
        """The last state within each running turn: its rows are in use, but it can be evicted."""
        ends = (each for each in self if each.reason.is_of_one_turn and not each.children)
        return [
            each
            for each in ends
            if not (each.is_superseded or each.reason == Reason.HANDED_OFF)
            and {ids[-1] in idle_blocks for ids in each.blocks} == {False, True}
        ]

    def count_freed_blocks(self, snapshots: Iterable[Snapshot], idle_blocks: Container[int]) -> int:
        """By evicting all of these. Rows that another snapshot shares would stay."""
        num_gone = Counter(chain.from_iterable(each.block_ids() for each in snapshots))
        idle = filter(idle_blocks.__contains__, num_gone)
        return sum(num_gone[block] == self._num_holders[block] for block in idle)

    def set_expendable(self, snapshots: set[Snapshot]) -> None:
        """These have a copy elsewhere, and go right after the superseded ones."""
        changed = snapshots ^ self._expendable
        self._expendable = snapshots
        self._rank_again(changed)

    def set_awaited(self, keys: Iterable[bytes]) -> None:
        """Waiting requests will resume from these. Unless they are expendable, they go last."""
        snapshots = set(filter(None, map(self.get, keys)))
        changed = snapshots ^ self.awaited
        self.awaited = snapshots
        for snapshot in snapshots:
            snapshot.is_superseded = False
        self.num_changes += bool(changed)
        self._rank_again(changed)

    def evict(self, snapshot: Snapshot) -> None:
        key, parent = snapshot.key, snapshot.parent
        self.num_changes += 1
        self._snapshots.discard(key)
        self._chains.remove(snapshot.chain, key)
        self._ghosts.add(key, snapshot.chain[-1], snapshot.num_tokens, snapshot.num_tokens)
        if len(self._ghosts.values) > _MAX_GHOSTS:
            self._ghosts.discard(next(iter(self._ghosts.values)))
        if self._stored.pop(key, None) is None:
            self._evicted.append(key)
        for block in snapshot.block_ids():
            self._num_holders[block] -= 1
            if not self._num_holders[block]:
                self._num_holders.pop(block)
                self._on_unparked(block)
        while snapshot.children:
            _adopt(parent, snapshot.children.pop())
        if parent:
            parent.children.remove(snapshot)
            self._enqueue(parent)  # it may now hold their rows alone

    def take_changes(self) -> tuple[list[bytes], list[Snapshot]]:
        """What was evicted and then what was stored, since the last call."""
        changes = self._evicted, list(self._stored.values())
        self._evicted, self._stored = [], {}
        return changes

    def _link(self, new: Snapshot) -> None:
        """Between its parent and the snapshots that extend it, which a tier gets in any order."""
        length = new.num_tokens
        parent = next(self._snapshots.prefixes_of(new.keys, length), None)
        for other in self._chains.starting_with(new.chain):
            is_sibling = other.parent is parent and other.num_tokens > length
            if is_sibling and other.keys.at(length) == new.key:
                _adopt(new, other)
        _adopt(parent, new)
        if parent:
            parent.children -= new.children

    def _count_superseded_blocks(self, idle_blocks: Container[int]) -> int:
        """At least so many would be freed: their states, and last pages that nothing shares."""
        ends = [ids[-1] for each in self if each.is_superseded for ids in each.blocks]
        idle = filter(idle_blocks.__contains__, ends)
        return list(map(self._num_holders.__getitem__, idle)).count(1)

    def _rank(self, snapshot: Snapshot) -> EvictionRank:
        """The lowest goes first. Ageing is the same for all, so ranks need no refreshing."""
        if snapshot.is_superseded:
            return False, snapshot.used_at
        if snapshot in self._expendable:
            return False, _LATER + snapshot.used_at
        if snapshot in self.awaited:
            return True, _LATER + snapshot.num_tokens
        num_saved = snapshot.num_tokens - (snapshot.parent.num_tokens if snapshot.parent else 0)
        if snapshot.children:
            num_own = list(map(self._num_holders.__getitem__, snapshot.block_ids())).count(1)
        else:  # or two branches of an ended session would each look cheap to keep
            num_own = len(list(snapshot.added_block_ids()))
        worth = log_worth(snapshot.chance, num_saved, num_own)
        return True, worth + snapshot.used_at / self._half_life

    def _rank_again(self, snapshots: Iterable[Snapshot]) -> None:
        for snapshot in snapshots:
            if self.get(snapshot.key) is snapshot:
                self._enqueue(snapshot)

    def _enqueue(self, snapshot: Snapshot) -> None:
        snapshot.rank = self._rank(snapshot)
        heapq.heappush(self._victims, (snapshot.rank, snapshot.key))
        if len(self._victims) > 4 * len(self._snapshots.values):
            self._victims = sorted((each.rank, each.key) for each in self)


def _adopt(parent: Snapshot | None, child: Snapshot) -> None:
    child.parent = parent
    if parent:
        parent.children.add(child)

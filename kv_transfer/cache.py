"""The snapshots parked on one worker.

This replaces vLLM's prefix cache, which hits only at multiples of a match unit and cannot keep a
state at the last token of an answer. A parked snapshot holds no reference in vLLM: its blocks
count as free, and it is evicted when the allocator wants one of them.
"""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from cluster_api.keys import PrefixKeys, count_shared_tokens
from cluster_api.proto.worker_pb2 import SnapshotInfo
from kv_transfer.jobs import BlockIds
from kv_transfer.retention import Reason, eviction_rank


@dataclass(eq=False)
class Snapshot:
    key: bytes
    num_tokens: int
    chain: list[bytes]
    """The keys of its whole chunks."""
    blocks: BlockIds
    reason: Reason
    used_at: float
    is_superseded: bool = False

    def block_ids(self) -> Iterator[int]:
        return (block for group in self.blocks for block in group)

    def info(self) -> SnapshotInfo:
        return SnapshotInfo(key=self.key, anchor=self.chain[-1], num_tokens=self.num_tokens)


@dataclass(frozen=True)
class Match:
    resumable: Snapshot | None = None
    """The longest snapshot that is a prefix of the tokens."""
    rows: Snapshot | None = None
    """The snapshot that shares most rows with them, wherever its own state is."""
    num_rows: int = 0

    @property
    def num_resumable_tokens(self) -> int:
        return self.resumable.num_tokens if self.resumable else 0


class SnapshotCache:
    def __init__(self, on_unparked: Callable[[int], None]) -> None:
        """`on_unparked` gets each block that the last snapshot in it has left."""
        self._on_unparked = on_unparked
        self._snapshots: dict[bytes, Snapshot] = {}
        self._num_holders: Counter[int] = Counter()
        self._stored: dict[bytes, Snapshot] = {}
        self._evicted: list[bytes] = []

    def __iter__(self) -> Iterator[Snapshot]:
        return iter(self._snapshots.values())

    def get(self, key: bytes) -> Snapshot | None:
        return self._snapshots.get(key)

    def holds(self, block_id: int) -> bool:
        return block_id in self._num_holders

    def match(self, keys: PrefixKeys, max_tokens: int) -> Match:
        resumable, rows, num_rows = None, None, 0
        for snapshot in self._snapshots.values():
            shared = count_shared_tokens(snapshot.chain, keys.chain)
            if self._is_prefix(snapshot, keys, max_tokens):
                if resumable is None or snapshot.num_tokens > resumable.num_tokens:
                    resumable = snapshot
                shared = snapshot.num_tokens
            if shared > num_rows:
                rows, num_rows = snapshot, shared
        return Match(resumable, rows, min(num_rows, max_tokens))

    def park(self, snapshot: Snapshot) -> None:
        """Its blocks must be in use now, and never be written below its length again."""
        assert snapshot.key not in self._snapshots
        self._snapshots[snapshot.key] = self._stored[snapshot.key] = snapshot
        self._num_holders.update(snapshot.block_ids())

    def supersede(self, keys: PrefixKeys, num_tokens: int) -> None:
        """A session has moved on: its turns' states up to `num_tokens` are the first to go."""
        for snapshot in self._snapshots.values():
            if snapshot.reason.is_of_one_turn and self._is_prefix(snapshot, keys, num_tokens):
                snapshot.is_superseded = True

    def evict_one(self, idle_blocks: Container[int]) -> None:
        """Evict the least valuable snapshot that has a block which nothing is using."""
        ranked = sorted(self._snapshots.values(), key=eviction_rank)
        self.evict(next(s for s in ranked if any(b in idle_blocks for b in s.block_ids())))

    def evict(self, snapshot: Snapshot) -> None:
        del self._snapshots[snapshot.key]
        if self._stored.pop(snapshot.key, None) is None:
            self._evicted.append(snapshot.key)
        for block in snapshot.block_ids():
            self._num_holders[block] -= 1
            if not self._num_holders[block]:
                del self._num_holders[block]
                self._on_unparked(block)

    def take_changes(self) -> tuple[list[bytes], list[Snapshot]]:
        """What was evicted and then what was stored, since the last call."""
        changes = self._evicted, list(self._stored.values())
        self._evicted, self._stored = [], {}
        return changes

    @staticmethod
    def _is_prefix(snapshot: Snapshot, keys: PrefixKeys, max_tokens: int) -> bool:
        return (
            snapshot.num_tokens <= max_tokens
            and snapshot.chain[-1] == keys.chain[len(snapshot.chain) - 1]
            and snapshot.key == keys.at(snapshot.num_tokens)
        )

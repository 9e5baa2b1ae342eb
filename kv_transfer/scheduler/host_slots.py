"""The host tier's allocator."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from kv_transfer.messages import BlockCopy
from kv_transfer.scheduler.cache import Snapshot, SnapshotCache


class LentSlots(NamedTuple):
    copies: list[BlockCopy]
    give_back: Callable[[], None]


class HostSlots:
    """Owns the tier's slots and the snapshots in them. For the engine's thread only.

    A slot holds one rank's bytes of one block. A host block has one slot, or one for each rank if
    the ranks share their memory and their bytes differ. Its id is never used again. Its slots are
    free once no snapshot has it and nothing pins it.
    """

    def __init__(self, num_slots: int, half_life: float, clock: Callable[[], float]) -> None:
        self.cache = SnapshotCache(self._release_if_unused, half_life, clock)
        self.num_slots = num_slots
        self.slots_of: dict[int, list[int]] = {}
        self._empty = list(range(num_slots))
        """A heap: ranks pin their memory from the first slot on."""
        self._pins: Counter[int] = Counter()
        self._num_blocks_made = 0

    def __contains__(self, block_id: object) -> bool:
        """Whether evicting the block's snapshots would free it."""
        return block_id not in self._pins

    @property
    def num_empty(self) -> int:
        return len(self._empty)

    @property
    def num_unpinned(self) -> int:
        return self.num_slots - sum(len(self.slots_of[block]) for block in self._pins)

    def allocate(self, num_slots: int) -> int:
        """A pinned block."""
        block = self._num_blocks_made = self._num_blocks_made + 1
        self.slots_of[block] = [heapq.heappop(self._empty) for _ in range(num_slots)]
        self._pins[block] = 1
        return block

    def locate(self, snapshot: Snapshot) -> list[BlockCopy]:
        """Every block's slots. None of them has a block in the engine's cache."""
        return [
            BlockCopy(group, page, 0, block, self.slots_of[block])
            for group, ids in enumerate(snapshot.blocks)
            for page, block in enumerate(ids)
        ]

    def pin(self, block_ids: Iterable[int]) -> None:
        self._pins.update(block_ids)

    def unpin(self, block_ids: Iterable[int]) -> None:
        for block in block_ids:
            self._pins[block] -= 1
            if not self._pins[block]:
                del self._pins[block]
                self._release_if_unused(block)

    def _release_if_unused(self, block: int) -> None:
        if block not in self._pins and not self.cache.holds(block):
            for slot in self.slots_of.pop(block):
                heapq.heappush(self._empty, slot)

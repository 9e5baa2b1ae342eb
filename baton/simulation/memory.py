"""One rank's cache memory: the real snapshot cache, over a model of vLLM's block pool."""

from collections import Counter
from itertools import count, islice

from baton.simulation.hardware import Machine
from cluster_api.keys import PrefixKeys
from kv_transfer.scheduler.cache import Snapshot, SnapshotCache
from kv_transfer.scheduler.retention import Reason


class SimulatedMemory:
    """Owns the blocks of one simulated worker. `cache` decides what is resumed and what is evicted.

    A block is in use by a job, or idle and held only by snapshots, or free. After `trim`, idle
    blocks lie within the capacity. Ids are never reused: pages count up from 1, and the blocks of
    states down from -1. Only its worker and engine call it, on the clock's thread.
    """

    def __init__(self, machine: Machine, half_life: float) -> None:
        self.capacity_bytes, self._page_tokens = machine.capacity_bytes, machine.page_tokens
        self.page_bytes = machine.page_tokens * machine.row_bytes
        self._state_bytes = machine.state_bytes // machine.num_ranks
        # The cache weighs a snapshot by its blocks, so a state takes as many as pages of its size.
        num_blocks = max(1, round(self._state_bytes / self.page_bytes))
        self._num_state_blocks = num_blocks if self._state_bytes else 0
        self._state_block_bytes = self._state_bytes // num_blocks
        self.num_blocks = self.capacity_bytes / self.page_bytes
        self.cache = SnapshotCache(self._on_unparked, half_life * self.num_blocks)
        self._page_ids, self._state_ids = count(1), count(-1, -1)
        self._num_users, self.idle_blocks = Counter[int](), set[int]()
        self._num_jobs = self.parked_bytes = 0

    @property
    def used_bytes(self) -> int:
        return len(self._num_users) * self.page_bytes + self._num_jobs * self._state_bytes

    def whole_pages(self, snapshot: Snapshot | None, num_tokens: int) -> list[int]:
        """Those that a job can share. It takes a copy of a page that it will write to."""
        return snapshot.blocks[0][: num_tokens // self._page_tokens] if snapshot else []

    def count_missing_bytes(self, shared: list[int], num_tokens: int) -> int:
        """What `reserve` would add to `used_bytes`."""
        num_pages = self._count_pages(num_tokens) - sum(map(self._num_users.__contains__, shared))
        return num_pages * self.page_bytes + self._state_bytes

    def reserve(self, shared: list[int], num_tokens: int) -> list[int]:
        """A job's state and its pages, which it returns. Call `trim` next."""
        self.parked_bytes -= len(self.idle_blocks.intersection(shared)) * self.page_bytes
        self.idle_blocks.difference_update(shared)
        pages = [*shared, *islice(self._page_ids, self._count_pages(num_tokens) - len(shared))]
        self._num_users.update(pages)
        self._num_jobs += 1
        return pages

    def release(self, pages: list[int]) -> None:
        self._num_jobs -= 1
        for page in pages:
            if (num_users := self._num_users.pop(page)) > 1:
                self._num_users[page] = num_users - 1
            elif self.cache.holds(page):
                self.idle_blocks.add(page)
                self.parked_bytes += self.page_bytes

    def park(
        self, keys: PrefixKeys, num_tokens: int, pages: list[int], reason: Reason
    ) -> Snapshot | None:
        """If it is new. `pages` are a job's, and still in use. Call `trim` next."""
        if not num_tokens or self.cache.get(keys.at(num_tokens)):
            return None
        state = list(islice(self._state_ids, self._num_state_blocks))
        rows = pages[: self._count_pages(num_tokens)]
        self.idle_blocks.update(state)
        self.parked_bytes += len(state) * self._state_block_bytes
        return self.cache.park(keys, num_tokens, (rows, state) if state else (rows,), reason)

    def store(self, other: Snapshot) -> None:
        """Park a copy of another tier's snapshot. Call `trim` next."""
        if not self.cache.get(other.key):
            match = self.cache.match(other.keys, other.num_tokens)
            pages = self.reserve(self.whole_pages(match.rows, match.num_rows), other.num_tokens)
            self.park(other.keys, other.num_tokens, pages, other.reason)
            self.release(pages)

    def trim(self) -> None:
        while self.idle_blocks and self.used_bytes + self.parked_bytes > self.capacity_bytes:
            self.cache.evict_one(self.idle_blocks)

    def _count_pages(self, num_tokens: int) -> int:
        return -(-num_tokens // self._page_tokens)

    def _on_unparked(self, block_id: int) -> None:
        if block_id in self.idle_blocks:
            self.idle_blocks.remove(block_id)
            self.parked_bytes -= self.page_bytes if block_id > 0 else self._state_block_bytes

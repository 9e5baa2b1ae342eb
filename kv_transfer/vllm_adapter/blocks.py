"""vLLM's block pool, with parked snapshots living among its free blocks."""

from collections.abc import Container, Iterable
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock, KVCacheBlockCopy
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import DFlashSlidingWindowManager

from cluster_api.state_writes import ANY_STATES, WriteAbility
from kv_transfer.kinds import STATE, CacheKind, SlidingWindow
from kv_transfer.messages import BlockIds
from kv_transfer.scheduler.cache import SnapshotCache

# A state moves to a new block with each chunk, and two steps can be in flight.
_PEAK_STATES = 3


class FreeBlockQueue:
    """Stands in for vLLM's free queue: empty blocks go first, then the cache picks a victim."""

    def __init__(self, blocks: list[KVCacheBlock], half_life: float) -> None:
        self.cache = SnapshotCache(self._on_unparked, half_life * len(blocks))
        self.parked: dict[int, KVCacheBlock] = {}
        self._empty = {block.block_id: block for block in blocks}

    @property
    def num_free_blocks(self) -> int:
        return len(self._empty) + len(self.parked)

    def popleft_n(self, count: int) -> list[KVCacheBlock]:
        while len(self._empty) < count:
            self.cache.evict_one(self.parked)
        # The most recently freed: on a CPU its pages are already resident.
        return [self._empty.popitem()[1] for _ in range(count)]

    def remove(self, block: KVCacheBlock) -> None:
        del (self.parked if block.block_id in self.parked else self._empty)[block.block_id]

    def append_n(self, blocks: Iterable[KVCacheBlock]) -> None:
        for block in blocks:
            (self.parked if self.cache.holds(block.block_id) else self._empty)[block.block_id] = (
                block
            )

    prepend_n = append_n

    def _on_unparked(self, block_id: int) -> None:
        if block_id in self.parked:
            self._empty[block_id] = self.parked.pop(block_id)


class VllmBlockTables:
    """Implements `BlockTables` on vLLM's block pool, for the engine's thread only.

    It owns the pool's free queue. Every block is in use, parked or empty, and never two of these.
    """

    def __init__(self, manager: KVCacheManager, kinds: list[CacheKind], half_life: float) -> None:
        self._manager, self.pool = manager, manager.block_pool
        self._groups = manager.coordinator.single_type_managers
        self.block_sizes: list[int] = [group.block_size for group in self._groups]
        self.kinds = kinds
        usable = [block for block in reversed(self.pool.blocks) if not block.is_null]
        self.free = FreeBlockQueue(usable, half_life)
        self._written: list[KVCacheBlock] = []
        self._copies: list[tuple[KVCacheBlock, KVCacheBlock]] = []
        self.pool.free_block_queue = self.free
        # vLLM's own prefix cache stays empty. Its setting stays on, for copy-on-write and for
        # state tables that are indexed by position.
        manager.coordinator.cache_blocks = _do_nothing
        for group in self._groups:
            group.keep_decode_resume_state = False

    @property
    def num_blocks(self) -> int:
        """One more is vLLM's placeholder."""
        return len(self.pool.blocks) - 1

    @property
    def num_used_blocks(self) -> int:
        """By requests and leases."""
        return self.num_blocks - self.free.num_free_blocks

    @property
    def num_parked_blocks(self) -> int:
        return len(self.free.parked)

    @property
    def idle_blocks(self) -> Container[int]:
        return self.free.parked

    def allocate(self, num_blocks: int) -> list[int]:
        return [block.block_id for block in self.pool.get_new_blocks(num_blocks)]

    def num_peak_blocks(self, num_tokens: int) -> int:
        """The most that a prompt holds at once, with a copy of the page that it resumes in."""
        total = 0
        for group, size, kind in zip(self._groups, self.block_sizes, self.kinds, strict=True):
            if kind == STATE:
                total += _PEAK_STATES + group.num_speculative_blocks
            elif isinstance(kind, SlidingWindow):
                total += min(num_tokens // size + 2, group.max_admission_blocks_per_request + 1)
            else:
                total += num_tokens // size + 2
        return total

    def fit_write_ability(self, of_model: WriteAbility) -> WriteAbility:
        """Which snapshots can be taken from inside a chunk, given the recurrent kernel's ability.

        None if a packed page would go on changing, or a draft keeps only a chunk's last window.
        """
        has_tail = any(isinstance(group, DFlashSlidingWindowManager) for group in self._groups)
        if has_tail or any(kind.unit_tokens > 1 for kind in self.kinds):
            return WriteAbility()
        return of_model if STATE in self.kinds else ANY_STATES

    def num_blocks_of(self, request_id: str) -> int:
        tables = self._manager.coordinator.get_blocks(request_id)
        return sum(not block.is_null for table in tables for block in table)

    def num_rows_in_use(self, blocks: BlockIds) -> int:
        """Of a snapshot's pages of rows, those that a request or a lease holds."""
        groups = zip(blocks, self.kinds, strict=False)
        pages = [page for ids, kind in groups if kind.is_prefix for page in ids]
        return len(pages) - sum(map(self.free.parked.__contains__, pages))

    def pin(self, block_ids: Iterable[int]) -> None:
        self.pool.touch([self.pool.blocks[block_id] for block_id in block_ids])

    def unpin(self, block_ids: Iterable[int]) -> None:
        self.pool.free_blocks(self.pool.blocks[block_id] for block_id in block_ids)

    def num_free_without(self, block_ids: Iterable[int]) -> int:
        return self.free.num_free_blocks - sum(map(self.free.parked.__contains__, block_ids))

    def copy_states(self, blocks: BlockIds, num_tokens: int) -> bool:
        groups = zip(blocks, self.kinds, strict=True)
        changing = [ids for ids, kind in groups if kind == STATE or num_tokens % kind.unit_tokens]
        if self.free.num_free_blocks < len(changing):
            return False
        for ids in changing:
            self.pin(ids[-1:])
            (target,) = self.pool.get_new_blocks(1)
            self._copies.append((self.pool.blocks[ids[-1]], target))
            ids[-1] = target.block_id
        return True

    def new_states(self) -> list[int] | None:
        if self.free.num_free_blocks < self.kinds.count(STATE):
            return None
        blocks = self.pool.get_new_blocks(self.kinds.count(STATE))
        self._written += blocks
        return [blocks.pop().block_id if kind == STATE else 0 for kind in self.kinds]

    def add_copies_to(self, output: SchedulerOutput) -> list[KVCacheBlock]:
        """Have this step make the copies. Returns the blocks to keep pinned until it has run."""
        pairs, self._copies = self._copies, []
        for source, target in pairs:
            copy = KVCacheBlockCopy(src_block_id=source.block_id, dst_block_id=target.block_id)
            output.kv_cache_block_copies = [*(output.kv_cache_block_copies or ()), copy]
        written, self._written = self._written, []
        return [block for pair in pairs for block in pair] + written

    def of_request(self, request_id: str, num_tokens: int) -> BlockIds:
        tables = self._manager.coordinator.get_blocks(request_id)
        blocks = []
        for table, size, kind in zip(tables, self.block_sizes, self.kinds, strict=True):
            pages = kind.pages(num_tokens, size)
            blocks.append([block.block_id for block in table[pages.start : pages.stop]])
        return tuple(blocks)

    def as_hit(self, blocks: BlockIds, num_tokens: int, with_state: bool) -> KVCacheBlocks:
        """A prefix-cache hit of any length: vLLM copies a partly used block before it writes."""
        tables = []
        for ids, size, kind in zip(blocks, self.block_sizes, self.kinds, strict=True):
            pages = kind.pages(num_tokens, size) if kind.is_prefix or with_state else range(0)
            table = [self.pool.blocks[block_id] for block_id in ids[: len(pages)]]
            tables.append([self.pool.null_block] * pages.start + table)
        return self._manager.create_kv_cache_blocks(tuple(tables))


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass

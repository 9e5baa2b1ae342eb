"""Where a write to the pool takes its bytes from."""

from collections.abc import Callable
from typing import NamedTuple

from kv_transfer.messages import BlockCopy
from kv_transfer.scheduler import host_metrics
from kv_transfer.scheduler.cache import Snapshot, SnapshotCache
from kv_transfer.scheduler.host_tier import HostTier
from kv_transfer.scheduler.interfaces import BlockTables


class PinnedSource(NamedTuple):
    snapshot: Snapshot
    on_host: list[BlockCopy]
    """Every block's slots, if the snapshot is the host tier's."""


class WriteSources:
    """The snapshots that this worker could write. For the engine's thread only.

    A write reads the host tier's copy. Only if the tier is off, or had no room for one, does it
    pin blocks of the engine's cache.
    """

    def __init__(self, cache: SnapshotCache, tables: BlockTables, host: HostTier) -> None:
        self._cache, self._tables, self._host = cache, tables, host

    def get(self, key: bytes) -> Snapshot | None:
        return self._cache.get(key) or self._host.cache.get(key)

    def list_held(self) -> list[Snapshot]:
        """The engine's cache before the host tier, and in each the last to be evicted first."""
        on_host = (each for each in self._host.cache if not self._cache.get(each.key))
        return [
            snapshot
            for tier in (self._cache, on_host)
            for snapshot in sorted(tier, key=lambda each: each.rank, reverse=True)
        ]

    def is_being_saved(self, key: bytes) -> bool:
        saved = self._host.cache.get(key)
        return saved is not None and not self._host.is_readable(saved)

    def is_branch_point(self, key: bytes) -> bool:
        """Whether two requests have resumed from it, or it is kept beyond its turn."""
        snapshot = self.get(key)
        return bool(snapshot and (snapshot.num_uses >= 2 or not snapshot.reason.is_of_one_turn))

    def pin(self, key: bytes, can_pin: Callable[[Snapshot], bool]) -> PinnedSource | None:
        """Of one that is not being saved. None if the write has to wait."""
        if saved := self._host.cache.get(key):
            self._host.slots.pin(saved.block_ids())
            return PinnedSource(saved, self._host.slots.locate(saved))
        snapshot = self._cache.get(key)
        if snapshot is None or not can_pin(snapshot):
            return None
        self._tables.pin(snapshot.block_ids())
        return PinnedSource(snapshot, [])

    def unpin(self, source: PinnedSource, is_damaged: bool) -> None:
        snapshot = source.snapshot
        if is_damaged and self._host.cache.get(snapshot.key) is snapshot:
            self._host.cache.evict(snapshot)
            host_metrics.COPIES.labels("pool_write", "failed").inc()
        (self._host.slots if source.on_host else self._tables).unpin(snapshot.block_ids())

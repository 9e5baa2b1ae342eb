"""What routers are told of an engine's snapshots, over its cache and its host tier."""

from typing import NamedTuple

from cluster_api.proto.worker_pb2 import SnapshotInfo
from kv_transfer.pool.directory import PoolDirectory
from kv_transfer.scheduler.cache import SnapshotCache


class SnapshotChanges(NamedTuple):
    """Apply each removal before the additions that follow it."""

    evicted: list[bytes]
    stored: list[SnapshotInfo]
    unpooled: list[bytes]
    pooled: list[SnapshotInfo]
    num_unparked: int
    """Snapshots that left the engine's cache, even if the host tier has them."""


def take_changes(cache: SnapshotCache, host: SnapshotCache, pool: PoolDirectory) -> SnapshotChanges:
    gone, infos, num_unparked = take_tier_changes(cache, host)
    return SnapshotChanges(gone, infos, *pool.take_changes(), num_unparked)


def take_tier_changes(
    cache: SnapshotCache, host: SnapshotCache
) -> tuple[list[bytes], list[SnapshotInfo], int]:
    """`evicted`, `stored` and `num_unparked`."""
    evicted, stored = cache.take_changes()
    dropped, saved = host.take_changes()
    infos, gone = [snapshot.info() for snapshot in stored], []
    for key in dict.fromkeys([*evicted, *dropped, *(snapshot.key for snapshot in saved)]):
        if cache.get(key):
            continue
        if snapshot := host.get(key):
            infos.append(snapshot.info(is_on_host=True))
        else:
            gone.append(key)
    return gone, infos, len(evicted)


def list_parked(cache: SnapshotCache, host: SnapshotCache) -> list[SnapshotInfo]:
    saved = [each.info(is_on_host=True) for each in host if not cache.get(each.key)]
    return [snapshot.info() for snapshot in cache] + saved

"""The worker's side of a reload that the router asks for."""

import pytest

from cluster_api.config import Config
from kv_transfer.layout import Layout
from kv_transfer.messages import HostSpec
from kv_transfer.scheduler.interfaces import CacheSpec
from kv_transfer.scheduler.manager import SnapshotManager
from tests.kv_transfer.scheduler.test_host_policy import SESSION_BLOCKS, Worker


@pytest.mark.parametrize("has_room", [True, False])
def test_a_snapshot_comes_back_with_no_request_if_there_is_room(has_room):
    worker = Worker(2 * SESSION_BLOCKS, 4 * SESSION_BLOCKS)
    spec = CacheSpec(Layout(()), {}, 1, 64, 1, False, host=HostSpec(40, 1, 1, (1, 1)))
    snapshots = SnapshotManager(Config(), spec, worker.cache, worker, "me", lambda: 0)
    worker.tier = snapshots.host
    key = worker.add_session(0)
    worker.cache.evict(worker.cache.get(key))
    running = worker.allocate(SESSION_BLOCKS + (not has_room))
    for asked in (b"unknown", key, key):
        snapshots.reload_ahead(asked)
    worker.unpin(running)
    worker.finish_copies()
    assert bool(worker.cache.get(key)) == has_room

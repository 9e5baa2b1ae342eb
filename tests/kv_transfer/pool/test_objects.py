"""How the helper's threads share Mooncake. The store is a stand-in."""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kv_transfer.pool.objects import StoreError, StoreObjects, StoreOutcome

NOT_FOUND = -704


class HeldStore:
    """A fetch ends only when the test lets it."""

    def __init__(self):
        self.begun, self.may_end = threading.Semaphore(0), threading.Semaphore(0)
        self.status = NOT_FOUND

    def register_buffer(self, address, num_bytes):
        return 0

    def batch_get_into(self, names, addresses, sizes):
        self.begun.release()
        assert self.may_end.acquire(timeout=30)
        return [self.status] * len(names)

    def batch_is_exist(self, names):
        return [1] * len(names)


def test_only_so_many_fetches_run_at_once_and_other_calls_pass_them():
    store = HeldStore()
    objects = StoreObjects(store, mmap.mmap(-1, 4096), max_fetches=2)
    with ThreadPoolExecutor(3) as threads:
        gets = [threads.submit(objects.get, ["a"], 1024 * slot, 8) for slot in range(3)]
        assert all(store.begun.acquire(timeout=30) for _ in range(2))
        assert not store.begun.acquire(timeout=0.05)
        assert objects.exist(["a"]) == [True]
        store.may_end.release()
        assert store.begun.acquire(timeout=30)
        store.may_end.release(2)
    assert [get.result() for get in gets] == [StoreOutcome.MISSING] * 3


def test_a_failed_fetch_gives_up_its_turn():
    store = HeldStore()
    objects = StoreObjects(store, mmap.mmap(-1, 4096), max_fetches=1)
    store.may_end.release(2)
    store.status = -800
    with pytest.raises(StoreError):
        objects.get(["a"], 0, 8)
    store.status = NOT_FOUND
    assert objects.get(["a"], 0, 8) == StoreOutcome.MISSING

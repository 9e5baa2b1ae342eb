import pytest

from tests.support.groups import for_group
from tests.support.rig import open_rig
from tests.support.store import free_store_address, running_store

FLAGS = ["--async-scheduling", "--max-model-len=4096", f"--kv-cache-memory-bytes={160 << 20}"]


@pytest.fixture(scope="session")
def store_address():
    return free_store_address()


@pytest.fixture(scope="module")
def shared_rig(store_address):
    settings = {"pool.address": store_address, "pool.min_tokens": 1, "pool.list_seconds": 0.5}
    settings |= {"pool.window_bytes": 1 << 20, "retention.interval_tokens": 1500}
    settings |= {"pool.idle_seconds": 0.1, "retention.ladder_min_tokens": 0}
    return for_group(lambda: open_rig(settings, [*FLAGS, "--max-num-batched-tokens=2048"]))


@pytest.fixture
def rig(shared_rig):
    """An empty engine with async scheduling, which does not use the pool."""
    shared_rig.reset()
    return shared_rig


@pytest.fixture(scope="module")
def store(tmp_path_factory, store_address):
    with running_store(tmp_path_factory.mktemp("store"), store_address, "--memory=64MiB") as child:
        yield child


@pytest.fixture
def pooled_rig(rig, store):
    rig.use_pool()
    return rig

"""Two ranks write the pool from the host tier that they share. The store is a dictionary."""

import pytest

from cluster_api.config import Config
from cluster_api.keys import PrefixKeys, pack_tokens
from kv_transfer.messages import BlockCopy, PoolWrite
from kv_transfer.pool.client import StoreClient
from kv_transfer.pool.objects import TRAILER_BYTES, StoreOutcome
from kv_transfer.pool.worker import PoolWorker
from tests.kv_transfer.worker.test_host_copies import NUM_TOKENS, ranks  # noqa: F401
from tests.support.cluster import wait_for

KEYS = PrefixKeys(pack_tokens(range(NUM_TOKENS)))
ON_HOST = [BlockCopy(0, 0, 0, 1, [0]), BlockCopy(0, 1, 0, 2, [1]), BlockCopy(1, 0, 0, 3, [2, 3])]
JOB = PoolWrite(0, KEYS.at(NUM_TOKENS), NUM_TOKENS, KEYS.chain, ([1, 2], [3]), "", [], ON_HOST)


@pytest.fixture
def stored(monkeypatch):
    """By part."""
    objects = {}

    def call(client, method, names, offset=0, size=0, writer=""):
        parts = [name.split("/")[3] for name in names]
        if method == "exist":
            return [part in objects for part in parts]
        for index, part in enumerate(parts):
            objects[part] = client.buffer[offset + index * (size + TRAILER_BYTES) :][:size]
        return StoreOutcome.DONE

    monkeypatch.setattr(StoreClient, "_keep", lambda _: None)
    monkeypatch.setattr(StoreClient, "call", call)
    return objects


def write(rank):
    pool = PoolWorker(Config(), rank._copier._cache, "test", lambda: None, rank._copier)
    pool.submit([JOB])
    return wait_for(pool.take_reports)[0].error


def test_the_objects_are_the_saved_bytes_whatever_the_cache_holds_by_now(ranks, stored):  # noqa: F811
    rows = ranks[0].rows[1:3].flatten(0, 1)[:NUM_TOKENS].numpy().tobytes()
    for rank in ranks:
        rank.copy(True, 1, 2, 3)
        rank.rows.zero_()
        rank.states.zero_()
    assert [write(rank) for rank in ranks] == ["", ""]
    heads = {f"s{head}of4": bytes([1 + head // 2]) * 32 for head in range(4)}
    assert stored == {"r0of1": rows, **heads}


@pytest.mark.parametrize("region, slot", [(0, 1), (1, 2)])
def test_one_changed_bit_stops_the_write(ranks, stored, region, slot):  # noqa: F811
    for rank in ranks:
        rank.copy(True, 1, 2, 3)
    ranks[0].host.as_cache().views[region][slot, 1, 15] ^= 1
    assert write(ranks[0]) == "rejected"
    assert not stored

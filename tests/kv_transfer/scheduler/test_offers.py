import pickle

import pytest

from cluster_api.proto.snapshot_pb2 import Shard
from kv_transfer.messages import LateShard, RankResults
from kv_transfer.scheduler.leases import Leases
from kv_transfer.scheduler.offers import OfferTracker
from tests.support.tables import Tables


@pytest.fixture
def tables():
    return Tables()


@pytest.fixture
def exports(tables):
    return OfferTracker(Leases(30, tables.pin, tables.unpin), tables.block_sizes, 2, "fingerprint")


def seal(exports, lease_id, first_row, *ranks):
    shards = [(lease_id, first_row, rank, Shard(endpoint=str(rank))) for rank in ranks]
    exports.on_rank_results([RankResults(shards=[shard]) for shard in shards])


def test_a_block_stays_pinned_until_its_last_lease_ends(tables):
    leases = Leases(30, tables.pin, tables.unpin)
    leases.hold("a", [1, 2], now=0)
    leases.hold("a", [2, 3], now=0)
    leases.hold("b", [3], now=0)
    assert leases.num_blocks == 3
    for _ in range(2):
        leases.release("a")
    assert tables.pinned() == {3}


def test_each_new_part_starts_a_leases_time_again(tables):
    leases = Leases(30, tables.pin, tables.unpin)
    leases.hold("a", [1], now=0)
    leases.hold("a", [2], now=20)
    assert leases.expire(49) == []
    assert leases.expire(50) == ["a"]
    assert not tables.pinned()


def test_a_part_is_offered_once_every_rank_has_sealed_it(exports):
    exports.offer("a", b"key", 100, range(100), ([1], [2]), now=0)
    assert len(exports.take_seals()) == 1
    seal(exports, "a", 0, 1)
    assert exports.take_offers() == []
    seal(exports, "a", 0, 0)
    (offer,) = exports.take_offers()
    assert [shard.endpoint for shard in offer.shards] == ["0", "1"]
    assert not exports.is_sealing


def test_a_part_whose_lease_ended_while_it_was_sealed_is_never_offered(exports, tables):
    exports.offer("a", b"key", 100, range(100), ([1], [2]), now=0)
    exports.take_seals()
    exports.release("a")
    seal(exports, "a", 0, 0, 1)
    assert exports.take_offers() == []
    assert not tables.pinned()


def test_an_expired_lease_frees_its_blocks_and_tells_the_puller(exports, tables):
    exports.offer("a", b"key", 100, range(100), ([1], [2]), now=0)
    assert exports.expire(30) == ["a"]
    assert [(offer.lease_id, bool(offer.error)) for offer in exports.take_offers()] == [("a", True)]
    assert exports.take_seals() == []
    assert not tables.pinned()


def test_a_late_shard_reaches_another_process_as_the_shard_itself():
    shard = Shard(row_checksums=b"12345678")
    assert pickle.loads(pickle.dumps(LateShard(lambda: shard))) == shard

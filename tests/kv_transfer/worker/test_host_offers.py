"""An offer from the host tier is as good as one from the cache, in any layout."""

import ctypes
import threading
from itertools import count

import pytest
from hypothesis import given, settings

from cluster_api.config.host_cache import HostCacheConfig
from kv_transfer.messages import BlockCopy, HostJob
from kv_transfer.scheduler.offers import first_offered_row
from kv_transfer.worker import host_memory
from kv_transfer.worker.host_copies import HostCopier
from kv_transfer.worker.reads import plan_reads
from tests.kv_transfer.worker.engines import Shape, Snapshot, on_each_rank
from tests.kv_transfer.worker.test_slicing import cases, with_recipes

pytestmark = pytest.mark.engine


def offer_from_both(snapshot, shape, rows):
    """The ranks are returned too, since the offers name their memory."""
    caches, blocks = snapshot.ranks(shape), snapshot.blocks(shape)
    config = HostCacheConfig(memory_bytes=8 << 20)
    hosts = on_each_rank(
        shape.num_ranks, lambda rank, gather: host_memory.HostMemory(config, caches[rank], gather)
    )
    widths, slots, names = hosts[0].spec.slots_per_block, count(1), count(1)
    copies = [
        BlockCopy(group, page, block, next(names), [next(slots) for _ in range(widths[group])])
        for group in sorted(set(snapshot.groups))
        for page, block in enumerate(blocks[group])
    ]
    for cache, host in zip(caches, hosts, strict=True):
        done = threading.Event()
        copier = HostCopier(cache, host, None, done.set)
        copier.submit([HostJob(0, True, snapshot.num_tokens, blocks, copies)])
        assert done.wait(30) and not copier.take_reports()[0].bad_blocks
    from_cache, from_host = (snapshot.offer(shape, caches, rows) for _ in range(2))
    for group, listed in enumerate(from_host.groups):
        listed.block_ids[:] = [copy.slots[0] for copy in copies if copy.group == group]
    for shard, host in zip(from_host.shards, hosts, strict=True):
        shard.CopyFrom(host.seal("", from_host, copies))
    return from_cache, from_host, (caches, hosts)


def assert_same_reads(snapshot, source, target, num_held):
    """For the rows that the target lacks, and the earlier ones that it may ask for after all."""
    first_row = first_offered_row(num_held, snapshot.num_tokens)
    for rows in filter(None, [range(first_row, snapshot.num_tokens), range(first_row)]):
        assert_same_part(snapshot, source, target, rows)


def assert_same_part(snapshot, source, target, rows):
    *offers, _alive = offer_from_both(snapshot, source, rows)
    for memory in snapshot.ranks(target, 0):
        expected, found = (
            [
                (b"".join(ctypes.string_at(*p) for p in read.pieces), read.checksums.tolist())
                for read in plan_reads(memory.slice, offer, rows.start, 1 << 20)
            ]
            for offer in offers
        )
        assert found == expected


@settings(max_examples=15, deadline=None)
@given(cases())
@with_recipes
def test_ranks_with_tiers_of_their_own_offer_the_caches_bytes_and_checksums(case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host_memory, "map_together", lambda *_: None)
        assert_same_reads(*case[:4])


@pytest.mark.parametrize("source", [Shape(4, page_rows=96), Shape(2, cuts=(3,))])
def test_ranks_that_share_a_tier_offer_one_copy_of_the_rows_and_their_own_states(source):
    assert_same_reads(Snapshot(700, extras=["draft"]), source, Shape(2), 320)

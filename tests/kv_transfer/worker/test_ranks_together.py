"""An engine's ranks as threads, with their real links and shared memory.

A peer is read straight from its memory, and the store is a dictionary.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from cluster_api.config import load_config
from cluster_api.keys import PrefixKeys, pack_tokens
from cluster_api.proto.snapshot_pb2 import Offer
from kv_transfer.messages import BlockCopy, HostJob, PoolWrite, PullJob, RankJobs
from kv_transfer.pool.client import StoreClient
from kv_transfer.pool.names import MARKER, ChainLink
from kv_transfer.pool.objects import TRAILER_BYTES, StoreOutcome
from kv_transfer.pool.parts import names_for
from kv_transfer.worker import connector_worker
from kv_transfer.worker.host_memory import HostMemory
from tests.kv_transfer.worker.engines import KEY, Shape, Snapshot, assert_equal, on_each_rank
from tests.support.cluster import wait_for

pytestmark = pytest.mark.engine

SNAPSHOT = Snapshot(1300, extras=("packed", "draft", "window", "groups"))
K3 = Snapshot(6000)
SHAPES = [Shape(4), Shape(2, 2, 64, 128), Shape(2, 2, 64, cuts=(3,))]


class DirectLanes(ThreadPoolExecutor):
    quarantined_bytes = 0

    def __init__(self, *settings):
        super().__init__(2)

    def submit(self, read, consume, peer):
        def run():
            data = bytearray(b"".join(ctypes.string_at(*piece) for piece in read.pieces))
            consume(torch.frombuffer(data, dtype=torch.uint8))

        return super().submit(run)


@pytest.fixture(autouse=True)
def stored(monkeypatch):
    objects = {}

    def call(client, method, names, offset=0, size=0, writer=""):
        if method == "exist":
            return [name in objects for name in names]
        for index, name in enumerate(names):
            start = offset + index * (size + TRAILER_BYTES)
            if method == "put":
                objects[name] = client.buffer[start : start + size]
            elif name in objects:
                client.buffer[start : start + size] = objects[name]
            else:
                return StoreOutcome.MISSING
        return StoreOutcome.DONE

    server = SimpleNamespace(endpoint="", register=lambda *place: None)
    monkeypatch.setattr(StoreClient, "_keep", lambda _: None)
    monkeypatch.setattr(StoreClient, "call", call)
    monkeypatch.setattr(connector_worker, "MooncakeTransport", lambda *settings: server)
    monkeypatch.setattr(connector_worker, "StagedReadPool", DirectLanes)
    monkeypatch.setattr(connector_worker, "check_own_read", lambda *parts: None)
    return objects


class Ranks:
    def __init__(self, snapshot, shape, num_held=None, **settings):
        self.snapshot, self.shape, self.blocks = snapshot, shape, snapshot.blocks(shape)
        self.memories = snapshot.ranks(shape, num_held)
        sizes = {"transfer.window_bytes": 1 << 16, "pool.window_bytes": 1 << 16}
        given = {"pool.address": "127.0.0.1:1", "host_cache.memory_bytes": 2 << 20, **sizes}
        config = load_config(None, given | settings, {})

        def make(rank, all_gather):
            host = HostMemory(config.host_cache, self.memories[rank], all_gather)
            return connector_worker.SnapshotConnectorWorker(
                config, self.memories[rank], "", host, None, all_gather
            )

        self.workers = on_each_rank(shape.num_ranks, make)
        self._keys = PrefixKeys(pack_tokens(range(snapshot.num_tokens)))

    def step(self, field, **jobs):
        """Each rank's report of that kind."""
        for worker in self.workers:
            worker.start_pulls(RankJobs(**jobs))
            worker.seal(RankJobs(**jobs))

        def report_of(worker):
            worker.take_finished_pulls()
            return getattr(worker.take_rank_results(), field, None)

        return [wait_for(lambda each=each: report_of(each))[0] for each in self.workers]

    def pull(self, *offers):
        """From the pool, if there is no offer."""
        num_tokens = self.snapshot.num_tokens
        key, chain = (KEY, ()) if offers else (self._keys.at(num_tokens), self._keys.chain)
        job = PullJob("", key, num_tokens, self.blocks, (), range(0), chain)
        return self.step("pulls", pulls=[job], offers=offers)

    def write_pool(self, on_host=()):
        keys, length = self._keys, self.snapshot.num_tokens
        end = ChainLink(length, keys.at(length), keys.chain[-1])
        labels = [names_for(self.snapshot.layout, "").of(MARKER, end)]
        job = PoolWrite(0, end.key, length, keys.chain, self.blocks, "", labels, on_host)
        assert not any(report.error for report in self.step("pool", pool=[job]))

    def copy_on_host(self, is_save):
        widths, copies, slot = self.workers[0].host_copier.host.spec.slots_per_block, [], 0
        for group, (ids, width) in enumerate(zip(self.blocks, widths, strict=False)):
            for page, block in enumerate(ids):
                copies.append(BlockCopy(group, page, block, slot, [*range(slot, slot + width)]))
                slot += width
        job = HostJob(0, is_save, self.snapshot.num_tokens, self.blocks, copies)
        assert not any(report.bad_blocks for report in self.step("host", host=[job]))
        return copies

    def forget(self):
        for memory, stale in zip(self.memories, self.snapshot.ranks(self.shape, 0), strict=True):
            for view, values in zip(memory.views, stale.views, strict=True):
                view.copy_(values)

    def assert_complete(self):
        assert_equal(self.memories, self.snapshot.ranks(self.shape))


def offers_of(snapshot):
    source = snapshot.ranks(Shape())
    parts = range(1024), range(1024, snapshot.num_tokens)
    return source, [snapshot.offer(Shape(), source, rows) for rows in parts]


def size_of(snapshot):
    return snapshot.layout.snapshot_bytes(snapshot.num_tokens)


@pytest.mark.parametrize("shape", [Shape(4), Shape(4, 4), Shape(2, 2, cuts=(3,))])
@pytest.mark.parametrize("source", ["peer", "pool"])
def test_a_snapshot_is_read_once_and_every_rank_reads_some(source, shape):
    _memories, offers = offers_of(K3)
    if source == "pool":
        Ranks(K3, Shape()).write_pool()
    ranks = Ranks(K3, shape, 0)
    reports = ranks.pull(*offers * (source == "peer"))
    assert not any(report.error for report in reports)
    ranks.assert_complete()
    assert sum(report.moved_bytes for report in reports) == size_of(K3)
    assert min(report.moved_bytes for report in reports) > size_of(K3) / 10


def test_without_sharing_every_rank_reads_the_rows():
    _memories, offers = offers_of(K3)
    ranks = Ranks(K3, Shape(2), 0, **{"transfer.share_reads": False})
    moved_bytes = sum(report.moved_bytes for report in ranks.pull(*offers))
    assert moved_bytes == 2 * size_of(K3) - K3.layout.state_bytes()
    ranks.assert_complete()


def test_one_ranks_failure_ends_the_pull_on_all_though_more_parts_are_due():
    (memory,), (first, second) = offers_of(K3)
    ranks, page = Ranks(K3, Shape(4), 0), K3.blocks(Shape())[0][3]
    memory.views[1][page, 5, 0] ^= 1
    assert {report.error for report in ranks.pull(first)} == {"checksum mismatch in the rows"}
    memory.views[1][page, 5, 0] ^= 1
    assert not any(report.error for report in ranks.pull(first, second))
    ranks.assert_complete()


def test_a_withdrawn_pull_ends_on_all_ranks():
    _memories, (first, _) = offers_of(K3)
    reports = Ranks(K3, Shape(4), 0).pull(first, Offer(error="the request ended"))
    assert {report.error for report in reports} == {"the request ended"}


def test_an_object_that_one_rank_misses_is_a_miss_on_all(stored):
    Ranks(K3, Shape()).write_pool()
    del stored[next(name for name in stored if "/r0of1" in name)]
    assert {report.error for report in Ranks(K3, Shape(4), 0).pull()} == {"missing"}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_kind_comes_back_from_the_host_tier(shape):
    ranks = Ranks(SNAPSHOT, shape)
    ranks.copy_on_host(is_save=True)
    ranks.forget()
    ranks.copy_on_host(is_save=False)
    ranks.assert_complete()


@pytest.mark.parametrize("is_on_host", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_ranks_write_every_kind_to_the_pool_together_for_another_layout(shape, is_on_host):
    writers, on_host = Ranks(SNAPSHOT, shape), ()
    if is_on_host:
        on_host = writers.copy_on_host(is_save=True)
        writers.forget()
    writers.write_pool(on_host)
    readers = Ranks(SNAPSHOT, Shape(2, 2, 192, 384, (5,)), 0)
    assert not any(report.error for report in readers.pull())
    readers.assert_complete()

"""Ranks' copies to and from one host tier, on arrays alone."""

import threading

import pytest
import torch

from cluster_api.config.host_cache import HostCacheConfig
from kv_transfer.kinds import ROWS, STATE
from kv_transfer.layout import Layout, Region
from kv_transfer.messages import BlockCopy, HostJob
from kv_transfer.worker.host_copies import HostCopier
from kv_transfer.worker.host_memory import HostMemory
from kv_transfer.worker.memory import CacheMemory
from tests.kv_transfer.worker.engines import on_each_rank

LAYOUT = Layout((Region("rows", ROWS, "x", 1, 16), Region("state", STATE, "x", 4, 32)))
NUM_TOKENS = 100


class Rank:
    def __init__(self, rank, all_gather):
        self.rows = torch.randint(256, (8, 64, 16), generator=torch.Generator()).byte()
        self.states = torch.full((8, 2, 32), rank + 1, dtype=torch.uint8)
        cache = CacheMemory(LAYOUT, rank, 2, [self.rows, self.states], [0, 1])
        self.host = HostMemory(HostCacheConfig(memory_bytes=3 << 12), cache, all_gather)
        self._done = threading.Semaphore(0)
        self._copier = HostCopier(cache, self.host, None, self._done.release)

    def copy(self, is_save, first, second, state):
        copies = [
            BlockCopy(0, 0, first, 1, [0]),
            BlockCopy(0, 1, second, 2, [1]),
            BlockCopy(1, 0, state, 3, [2, 3]),
        ]
        self._copier.submit([HostJob(0, is_save, NUM_TOKENS, ([first, second], [state]), copies)])
        self._done.acquire()
        return self._copier.take_reports()[0]


@pytest.fixture
def ranks():
    return on_each_rank(2, Rank)


def test_rows_are_saved_once_and_every_rank_gets_them_back_with_its_own_state(ranks):
    saved_bytes = sum(rank.copy(True, 1, 2, 3).moved_bytes for rank in ranks)
    assert saved_bytes == NUM_TOKENS * 16 + 4 * 32
    for rank in ranks:
        rank.states[6] = 0
        assert not rank.copy(False, 4, 5, 6).bad_blocks
        assert torch.equal(rank.rows[4:6].flatten(0, 1)[:100], rank.rows[1:3].flatten(0, 1)[:100])
        assert not rank.rows[5, 36:].any()
        assert torch.equal(rank.states[6], rank.states[3])


def test_one_changed_bit_names_its_block(ranks):
    for rank in ranks:
        rank.copy(True, 1, 2, 3)
    ranks[0].host.as_cache().views[0][1, 35, 15] ^= 1
    assert [rank.copy(False, 4, 5, 6).bad_blocks for rank in ranks] == [[2], [2]]

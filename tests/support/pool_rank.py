"""One rank's real pool worker over a small cache of known bytes, with no engine."""

from contextlib import closing, contextmanager

import numpy as np

from cluster_api.config import load_config
from cluster_api.keys import PrefixKeys, pack_tokens
from kv_transfer.kinds import ROWS, STATE
from kv_transfer.layout import Layout, Region
from kv_transfer.messages import Distrust, PoolWrite, PullJob, Purge
from kv_transfer.pool.client import PoolError
from kv_transfer.pool.directory import PoolDirectory
from kv_transfer.pool.directory_link import DirectoryLink
from kv_transfer.pool.names import ChainLink, PooledSnapshot
from kv_transfer.pool.parts import names_for
from tests.support.cluster import wait_for

PAGE_TOKENS, NUM_PAGES = 48, 32
BLOCKS = list(range(NUM_PAGES)), [0]


def small_layout(state_bytes=24):
    states = [Region(f"kda{size}", STATE, "float32", 2, size) for size in (8, state_bytes)]
    return Layout((*states, *(Region(f"mla{n}", ROWS, "float32", 1, n) for n in (8, 16))))


def known_bytes(layout):
    """For each region, as [block, unit, byte]. The released entries hold these."""
    for index, region in enumerate(layout.regions):
        units = (1, region.num_heads) if region.kind == STATE else (NUM_PAGES, PAGE_TOKENS)
        numbers = np.arange(np.prod(units) * region.head_bytes) * 7 + index
        yield (numbers % 251).astype(np.uint8).reshape(*units, -1)


class PoolRank:
    def __init__(self, address, layout, fingerprint):
        import torch

        from kv_transfer.pool.worker import PoolWorker
        from kv_transfer.worker.memory import CacheMemory

        config = load_config(None, {"pool.address": address, "pool.list_seconds": 0.2}, {})
        self._known = [torch.from_numpy(each) for each in known_bytes(layout)]
        groups = [int(region.kind == STATE) for region in layout.regions]
        self._memory = CacheMemory(layout, 0, 1, [each.clone() for each in self._known], groups)
        self._worker = PoolWorker(config, self._memory, fingerprint, lambda: None)
        self._names = names_for(layout, fingerprint)
        self._link = DirectoryLink(config.pool, self._names)
        self._directory = PoolDirectory(self._link)

    def close(self):
        self._link.close()
        self._worker.client.close()

    def listed(self):
        """The lengths of the entries in its directory; None while the store is down."""
        self._directory.take_changes()
        lengths = sorted(entry.end.num_tokens for entry in self._directory.entries.values())
        return lengths if self._directory.is_up else None

    def write(self, length, salt="", writer="test"):
        for view, known in zip(self._memory.views, self._known, strict=True):
            view.copy_(known)
        keys = PrefixKeys(pack_tokens(range(length)), salt)
        end = ChainLink(length, keys.at(length), keys.chain[-1])
        labels = self._names.of_labels(PooledSnapshot(end))
        self._run(PoolWrite(0, end.key, length, keys.chain, BLOCKS, writer, labels))

    def purge(self):
        self._run(Purge(0))

    def distrust(self, writer):
        self._run(Distrust(0, writer))

    def resumes(self, length, salt=""):
        """Whether a read into an empty cache succeeds. If so, its bytes must be the known ones."""
        keys = PrefixKeys(pack_tokens(range(length)), salt)
        for view in self._memory.views:
            view.zero_()
        try:
            job = PullJob("", keys.at(length), length, BLOCKS, (), range(0), keys.chain)
            self._worker.read(job, lambda: True)
        except PoolError:
            return False
        regions = zip(self._memory.layout.regions, self._memory.views, self._known, strict=True)
        for region, view, known in regions:
            used = slice(None if region.kind == STATE else length)
            assert view.flatten(0, 1)[used].equal(known.flatten(0, 1)[used])
        return True

    def _run(self, job):
        def succeeds():
            self._worker.submit([job])
            return not wait_for(self._worker.take_reports)[0].error

        wait_for(succeeds, 30, f"{type(job).__name__} to succeed")


@contextmanager
def pool_rank(address, fingerprint="fingerprint", state_bytes=24):
    with closing(PoolRank(address, small_layout(state_bytes), fingerprint)) as rank:
        yield rank

"""Engines of any layout as arrays. Where a byte belongs is worked out here token by token."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from cluster_api.proto.snapshot_pb2 import BlockGroup, Offer
from kv_transfer.kinds import PACKED, ROWS, STATE, SlidingWindow
from kv_transfer.layout import Layout, Region
from kv_transfer.slices import Split
from kv_transfer.worker.memory import CacheMemory

KEY, STALE = bytes(range(16)), 255
TARGET, STATES, DRAFT, WINDOW = range(4)
"""The cache groups. Only the first is dealt out by context parallelism."""


class Shape(NamedTuple):
    tp: int = 1
    dcp: int = 1
    interleave: int = 1
    page_rows: int = 64
    """In one rank's page."""
    cuts: tuple[int, ...] = ()
    """The regions at which the second and later stages begin."""

    @property
    def num_ranks(self):
        return self.tp * (len(self.cuts) + 1)

    def page_tokens(self, group):
        return self.page_rows * (self.dcp if group == TARGET else 1)


class Snapshot:
    """For each region, its bytes as [unit, head, byte]. A state has one unit."""

    def __init__(self, num_tokens, state_heads=16, row_heads=1, extras=()):
        """`extras` may name "packed", "draft", "window" and "groups", which are Mamba2's."""
        kinds = [(STATE, state_heads, 8, STATES), (ROWS, row_heads, 16, TARGET)]
        kinds += [(STATE, state_heads, 24, STATES), (STATE, state_heads, 256, STATES)]
        kinds += [(ROWS, row_heads, 40, TARGET)]
        kinds += [(PACKED, 1, 64 * 12, TARGET)] * ("packed" in extras)
        kinds += [(STATE, 1, 16, STATES)] * ("groups" in extras)
        kinds += [(ROWS, 1, 24, DRAFT)] * ("draft" in extras)
        kinds += [(SlidingWindow(599), 2, 8, WINDOW)] * 2 * ("window" in extras)
        regions = [Region(str(i), kind, "x", *rest[:2]) for i, (kind, *rest) in enumerate(kinds)]
        self.layout, self.groups = Layout(tuple(regions)), [each[3] for each in kinds]
        self.num_tokens, random = num_tokens, np.random.default_rng(num_tokens)
        counts = {STATE: 1, PACKED: -(-num_tokens // 64)}
        shapes = [(counts.get(r.kind, num_tokens), r.num_heads, r.head_bytes) for r in regions]
        self.truth = [random.integers(1, STALE, shape, np.uint8) for shape in shapes]
        self.first_in_window = max(0, num_tokens - 599)

    def blocks(self, shape, seed=0):
        """Out of order, among two that are not the snapshot's."""
        found = []
        for group in range(4):
            size = shape.page_tokens(group)
            count = -(-self.num_tokens // size) - (group == WINDOW) * (self.first_in_window // size)
            count = 1 if group == STATES else count
            found.append(np.random.default_rng(seed).permutation(count + 2)[:count].tolist())
        return tuple(found)

    def rank(self, shape, rank, num_held=None):
        """With the whole snapshot, or else its first rows. All else is stale, as after use."""
        stage, place = divmod(rank, shape.tp)
        stages = tuple(sum(cut <= i for cut in shape.cuts) for i in range(len(self.groups)))
        blocks, views = self.blocks(shape), []
        for index, (region, group) in enumerate(zip(self.layout.regions, self.groups, strict=True)):
            first = place * region.num_heads // shape.tp
            data = self.truth[index][:, first : first + max(1, region.num_heads // shape.tp)]
            ids = blocks[group]
            if stages[index] != stage:
                view = np.zeros((len(ids) + 2, 0, 0), np.uint8)
            elif region.kind == STATE:
                view = np.full((3, *data.shape[1:]), STALE, np.uint8)
                view[ids[0]] = data[0] if num_held is None else STALE
            else:
                view = self._pages(shape, place, region.kind, group, ids, data, num_held)
            views.append(torch.from_numpy(view))
        shares = tuple(shape.dcp if group == TARGET else 1 for group in self.groups)
        split = Split(len(shape.cuts) + 1, stages, shares, shape.interleave)
        split = split if shape.cuts or shape.dcp > 1 else Split()
        return CacheMemory(self.layout, rank, shape.num_ranks, views, self.groups, split)

    def ranks(self, shape, num_held=None):
        return [self.rank(shape, rank, num_held) for rank in range(shape.num_ranks)]

    def offer(self, shape, ranks, rows=None, endpoints=None):
        rows, blocks = rows or range(self.num_tokens), self.blocks(shape)
        key = KEY if rows.stop == self.num_tokens else None
        return Offer(
            key=KEY,
            num_tokens=self.num_tokens,
            first_row=rows.start,
            end_row=rows.stop,
            groups=[
                BlockGroup(block_size=shape.page_tokens(group), block_ids=ids)
                for group, ids in enumerate(blocks)
            ],
            shards=[
                memory.seal(endpoints[memory.rank] if endpoints else "", blocks, rows, key).finish()
                for memory in ranks
            ],
        )

    def _pages(self, shape, place, kind, group, ids, data, num_held):
        """As vLLM's slot mapping has it."""
        unit, dcp = kind.unit_tokens, shape.dcp if group == TARGET else 1
        view = np.full((len(ids) + 2, shape.page_rows // unit, data[0].size), STALE, np.uint8)
        first = self.first_in_window if group == WINDOW else 0
        if num_held is None:
            view[ids] = 0
        stop = self.num_tokens if num_held is None else num_held * kind.is_prefix
        tokens = np.arange(first, stop, unit)
        pages, offsets = np.divmod(tokens, shape.page_rows * dcp)
        turns, rest = np.divmod(offsets, shape.interleave)
        rows, is_own = turns // dcp * shape.interleave + rest, turns % dcp == place % dcp
        at = np.array(ids)[pages - first // shape.page_rows][is_own], rows[is_own] // unit
        view[at] = data[tokens[is_own] // unit].reshape(-1, data[0].size)
        return view


def assert_equal(ranks, expected):
    for memory, wanted in zip(ranks, expected, strict=True):
        for index, view in enumerate(memory.views):
            assert view.equal(wanted.views[index]), (memory.rank, memory.layout.regions[index])


def on_each_rank(num_ranks, make):
    """The results of `make(rank, all_gather)`, each on a thread of its own."""
    barrier, values = threading.Barrier(num_ranks, timeout=30), [None] * num_ranks

    def run(rank):
        def all_gather(value):
            barrier.wait()
            values[rank] = value
            barrier.wait()
            return list(values)

        return make(rank, all_gather)

    with ThreadPoolExecutor(num_ranks) as pool:
        return list(pool.map(run, range(num_ranks)))

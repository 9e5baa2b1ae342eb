"""Any topology reads any other's snapshot, from a peer or from the pool, byte for byte."""

import ctypes

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cluster_api.keys import PrefixKeys, floor_to_chunk, pack_tokens
from cluster_api.proto.snapshot_pb2 import BlockGroup, Offer
from kv_transfer.layout import Layout, Region
from kv_transfer.pool.names import ChainLink
from kv_transfer.pool.parts import names_for
from kv_transfer.worker.reads import min_window_bytes, plan_reads

pytestmark = pytest.mark.engine

sides = st.tuples(st.sampled_from([1, 2, 4, 8]), st.sampled_from([16, 64, 96, 384]))
cases = given(
    source=sides,
    target=sides,
    state_heads=st.sampled_from([8, 24, 96]),
    row_heads=st.sampled_from([1, 2, 8]),
    num_tokens=st.integers(1, 400),
    num_held=st.integers(0, 400),
    window_bytes=st.sampled_from([1, 20000, 1 << 20]),
)
K3 = {"state_heads": 96, "row_heads": 1, "num_tokens": 385}
k3_recipe = example(source=(8, 96), target=(1, 384), num_held=0, window_bytes=1, **K3)
and_back = example(source=(1, 384), target=(8, 96), num_held=130, window_bytes=20000, **K3)


def make_snapshot(state_heads, row_heads, num_tokens):
    """A layout, and for each region its bytes as [head, byte] or [token, head, byte]."""
    regions = [Region(f"kda{size}", True, "float32", state_heads, size) for size in (8, 24, 256)]
    regions += [Region(f"mla{size}", False, "float32", row_heads, size) for size in (16, 40)]
    random = np.random.default_rng(num_tokens)
    shapes = (([] if r.is_state else [num_tokens]) + [r.num_heads, r.head_bytes] for r in regions)
    return Layout(tuple(regions)), [random.integers(1, 256, shape, np.uint8) for shape in shapes]


def make_rank(layout, truth, rank, side, num_tokens, rows, with_state):
    """One rank's cache, holding `rows` of the truth in pages that are out of order."""
    import torch

    from kv_transfer.worker.memory import CacheMemory

    num_ranks, block_size = side
    num_pages = -(-num_tokens // block_size)
    pages = np.random.default_rng(block_size).permutation(num_pages + 2)[:num_pages].tolist()
    views = []
    for region, data in zip(layout.regions, truth, strict=True):
        count = max(1, region.num_heads // num_ranks)
        own = slice(first := rank * region.num_heads // num_ranks, first + count)
        if region.is_state:
            view = np.zeros((3, count, region.head_bytes), np.uint8)
            view[1] = data[own] * with_state
        else:
            view = np.zeros((num_pages + 2, block_size, count * region.head_bytes), np.uint8)
            for token in rows:
                view[pages[token // block_size], token % block_size] = data[token, own].ravel()
        views.append(torch.from_numpy(view))
    groups = [int(region.is_state) for region in layout.regions]
    return CacheMemory(layout, rank, num_ranks, views, groups), (pages, [1])


def whole_ranks(layout, truth, side, num_tokens):
    rows = range(num_tokens)
    return [make_rank(layout, truth, rank, side, num_tokens, rows, True) for rank in range(side[0])]


def assert_equal(memory, expected):
    for view, wanted in zip(memory.views, expected.views, strict=True):
        assert view.equal(wanted)


@settings(max_examples=60, deadline=None)
@cases
@k3_recipe
@and_back
def test_a_pull_moves_exactly_what_each_rank_lacks(
    source, target, state_heads, row_heads, num_tokens, num_held, window_bytes
):
    import torch

    layout, truth = make_snapshot(state_heads, row_heads, num_tokens)
    held, key = floor_to_chunk(min(num_held, num_tokens)), bytes(range(16))
    sources = whole_ranks(layout, truth, source, num_tokens)
    offer = Offer(
        num_tokens=num_tokens,
        end_row=num_tokens,
        groups=[BlockGroup(block_size=source[1], block_ids=ids) for ids in sources[0][1]],
        shards=[memory.seal("", blocks, range(num_tokens), key) for memory, blocks in sources],
    )
    window_bytes = max(window_bytes, min_window_bytes(layout))
    for rank, (expected, _) in enumerate(whole_ranks(layout, truth, target, num_tokens)):
        memory, blocks = make_rank(layout, truth, rank, target, num_tokens, range(held), False)
        reads = plan_reads(layout, offer, rank, target[0], held, window_bytes)
        for read in reads:
            data = bytearray(b"".join(ctypes.string_at(*piece) for piece in read.pieces))
            staged = torch.frombuffer(data, dtype=torch.uint8)
            assert len(data) <= window_bytes
            assert np.array_equal(memory.checksums_of(read.cells, staged, key), read.checksums)
            memory.scatter(read.cells, staged, blocks)
        assert_equal(memory, expected)
        if row_heads == 1:
            lacking = layout.state_bytes() // target[0] + (num_tokens - held) * layout.row_bytes()
            assert sum(read.num_bytes for read in reads) == lacking


@pytest.mark.parametrize("version, stretch", [(1, 1), (2, 4)])
@settings(max_examples=30, deadline=None)
@cases
@k3_recipe
@and_back
def test_pool_objects_are_written_once_and_read_by_any_topology(
    version, stretch, source, target, state_heads, row_heads, num_tokens, num_held, window_bytes
):
    import torch

    from kv_transfer.pool.packing import Packing

    num_tokens, held = num_tokens * stretch, floor_to_chunk(num_held * stretch)
    layout, truth = make_snapshot(state_heads, row_heads, num_tokens)
    names = names_for(layout, "test").in_format(version)
    keys = PrefixKeys(pack_tokens(range(num_tokens)))
    end = ChainLink(num_tokens, keys.at(num_tokens), keys.chain[-1])
    links, objects = names.row_links(end, keys.chain), {}

    def windows(memory, blocks, links, is_write, first_row=0):
        packing = Packing(memory, names, window_bytes)
        yield from packing.state_windows(end, blocks, is_write)
        yield from packing.row_windows(links, blocks, is_write, first_row)

    for memory, blocks in whole_ranks(layout, truth, source, num_tokens):
        for window in windows(memory, blocks, links, is_write=True):
            assert objects.keys().isdisjoint(window.names)
            staged = torch.zeros(window.staged_bytes, dtype=torch.uint8)
            window.gather(staged)
            pieces = (ctypes.string_at(*piece) for piece in window.list_pieces().tolist())
            assert b"".join(pieces) == staged.numpy().tobytes()
            objects |= zip(window.names, staged.view(len(window.names), -1), strict=True)
    assert set(objects) == set(names.of_entry(end, keys.chain)[1:])

    lacking, rows = [link for link in links if link.num_tokens > held], range(min(held, num_tokens))
    for rank, (expected, _) in enumerate(whole_ranks(layout, truth, target, num_tokens)):
        memory, blocks = make_rank(layout, truth, rank, target, num_tokens, rows, False)
        for window in windows(memory, blocks, lacking, False, held):
            window.scatter(torch.stack([objects[name] for name in window.names]))
        assert_equal(memory, expected)

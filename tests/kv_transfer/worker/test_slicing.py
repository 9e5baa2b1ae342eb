"""Any layout reads any other's snapshot, from a peer or from the pool, byte for byte."""

import ctypes
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from cluster_api.keys import PrefixKeys, floor_to_chunk, pack_tokens
from kv_transfer.pool.names import ChainLink
from kv_transfer.pool.packing import Packing
from kv_transfer.pool.parts import names_for
from kv_transfer.worker.reads import min_window_bytes, plan_share
from tests.kv_transfer.worker.engines import KEY, Shape, Snapshot, assert_equal

pytestmark = pytest.mark.engine

EXTRAS = "packed", "draft", "window", "groups"


def divisors(number):
    return [each for each in range(1, number + 1) if number % each == 0]


@st.composite
def shapes(draw, snapshot, row_heads, unit):
    tp = draw(st.sampled_from([1, 2, 4, 8, 16]))
    dcp = draw(st.sampled_from(divisors(min(8, max(1, tp // row_heads)))))
    page_rows = draw(st.sampled_from([n for n in (16, 64, 96, 384) if n % unit == 0]))
    interleave = draw(st.sampled_from([n for n in divisors(page_rows) if n % unit == 0]))
    cuts = draw(st.sets(st.integers(1, len(snapshot.groups) - 1), max_size=3))
    return Shape(tp, dcp, interleave, page_rows, tuple(sorted(cuts)))


@st.composite
def cases(draw):
    """A snapshot, the layouts of its source and target, the target's rows, and a window's bytes."""
    num_tokens, row_heads = draw(st.integers(1, 1400)), draw(st.sampled_from([1, 1, 2, 8]))
    extras = draw(st.sets(st.sampled_from(EXTRAS)))
    snapshot = Snapshot(num_tokens, draw(st.sampled_from([16, 96])), row_heads, extras)
    sides = shapes(snapshot, row_heads, 64 if "packed" in extras else 1)
    num_held = floor_to_chunk(draw(st.integers(0, num_tokens)))
    return snapshot, draw(sides), draw(sides), num_held, draw(st.sampled_from([1, 20000, 1 << 20]))


def with_recipes(test):
    k3, everything = Snapshot(1100, 96), Snapshot(1100, 96, extras=EXTRAS)
    tp8, dcp8, pp2 = Shape(8, page_rows=96), Shape(8, 8, 1, 96), Shape(8, cuts=(3,))
    for case in (
        (k3, tp8, Shape(page_rows=384), 0, 1),
        (k3, Shape(page_rows=384), tp8, 128, 20000),
        (k3, pp2, dcp8, 0, 20000),
        (k3, dcp8, pp2, 576, 20000),
        (everything, Shape(16, 8, 64, cuts=(1, 2, 7)), Shape(4, 2, 128, 384, (5,)), 64, 20000),
    ):
        test = example(case)(test)
    return test


def pull(snapshot, source, target, num_held, window_bytes, machine_size=1):
    """In two parts, as a handoff's comes. Returns the bytes that each rank read."""
    num_tokens, sources = snapshot.num_tokens, snapshot.ranks(source)
    middle = floor_to_chunk(num_tokens // 2)
    parts = [rows for rows in (range(middle), range(middle, num_tokens)) if rows]
    offers = [snapshot.offer(source, sources, rows) for rows in parts]
    window_bytes = max(window_bytes, min_window_bytes(snapshot.layout))
    ranks, blocks = snapshot.ranks(target, num_held), snapshot.blocks(target)
    slices, num_read, awaited, sent = ranks[0].slice.of_ranks, [0] * len(ranks), [], []
    for memory in ranks:
        memory.clear_page_ends(blocks, num_tokens)
    for memory, (turn, offer) in product(ranks, enumerate(offers)):
        members = slices[memory.rank - memory.rank % machine_size :][:machine_size]
        reads, labels = plan_share(memory.slice, members, offer, num_held, window_bytes, turn)
        awaited += [(memory.rank, label) for label in labels]
        for read in reads:
            data = bytearray(b"".join(ctypes.string_at(*piece) for piece in read.pieces))
            staged = torch.frombuffer(data, dtype=torch.uint8)
            assert len(data) <= window_bytes
            assert np.array_equal(memory.checksums_of(read.content, staged, KEY), read.checksums)
            for rank in (memory.rank, *read.others):
                ranks[rank].scatter(read.content, staged, blocks, num_tokens)
            sent += [(rank, read.label) for rank in read.others]
            num_read[memory.rank] += len(data)
    assert sorted(sent) == sorted(set(awaited)) == sorted(awaited)
    assert_equal(ranks, snapshot.ranks(target))
    return num_read


@settings(max_examples=40, deadline=None)
@given(cases())
@with_recipes
def test_a_pull_gives_each_rank_exactly_its_slice(case):
    snapshot, _, _, num_held, _ = case
    assert sum(pull(*case, machine_size=8)) >= snapshot.layout.snapshot_bytes(
        snapshot.num_tokens, num_held
    )


@pytest.mark.parametrize("interleave", divisors(96))
def test_every_interleave_is_read_and_written(interleave):
    snapshot, dealt = Snapshot(500), Shape(4, 4, interleave, 96)
    for other in (Shape(), Shape(2, 2, 4, 16)):
        pull(snapshot, dealt, other, 64, 20000)
        pull(snapshot, other, dealt, 64, 20000)


@pytest.mark.parametrize(
    ("source", "target", "num_copies"),
    [
        (Shape(8), Shape(), 1),
        (Shape(), Shape(4), 4),
        (Shape(8, 8), Shape(8, 8, page_rows=96), 1),
        (Shape(2, cuts=(2,)), Shape(cuts=(2,)), 1),
        (Shape(4, 4, cuts=(3,)), Shape(), 1),
    ],
)
def test_ranks_need_one_state_between_them_and_only_the_rows_that_they_lack(
    source, target, num_copies
):
    snapshot = Snapshot(700)
    rows, state = (700 - 128) * snapshot.layout.row_bytes(), snapshot.layout.state_bytes()
    assert sum(pull(snapshot, source, target, 128, 20000)) == state + num_copies * rows


@pytest.mark.parametrize("source", [Shape(), Shape(8), Shape(8, 8), Shape(8, cuts=(3,))])
@pytest.mark.parametrize("target", [Shape(8), Shape(8, 8), Shape(4, 2, cuts=(2,))])
def test_ranks_on_one_machine_read_a_snapshot_once_between_them(source, target):
    snapshot = Snapshot(4096)
    num_read = pull(snapshot, source, target, 0, 1, machine_size=8)
    assert sum(num_read) == snapshot.layout.state_bytes() + 4096 * snapshot.layout.row_bytes()
    assert max(num_read) < 2 * sum(num_read) / 8


def test_rows_dealt_out_singly_are_placed_by_a_few_copies(monkeypatch):
    """Not by one for each token, which the host would loop over."""
    from kv_transfer.worker import memory

    sizes, copy_units = [], memory.copy_units
    monkeypatch.setattr(
        memory, "copy_units", lambda table, on: sizes.append(len(table)) or copy_units(table, on)
    )
    singly, whole, by_page = Shape(8, 8, 1, 1536), Shape(page_rows=5760), Shape(4, 4, 1536, 1536)
    for source, target in (singly, whole), (whole, singly), (singly, by_page), (by_page, singly):
        pull(Snapshot(12288), source, target, 0, 1 << 20)
    assert max(sizes) <= 8


def windows_of(packing, snapshot, names, blocks, is_write, first_row=0):
    keys = PrefixKeys(pack_tokens(range(snapshot.num_tokens)))
    end = ChainLink(snapshot.num_tokens, keys.at(snapshot.num_tokens), keys.chain[-1])
    links = [link for link in names.row_links(end, keys.chain) if link.num_tokens > first_row]
    windows = list(packing.state_windows(end, blocks, is_write))
    windows += packing.row_windows(links, blocks, is_write, first_row)
    return windows, names.of_entry(end, keys.chain)[1:]


def write_objects(snapshot, shape, names, window_bytes):
    packings = [Packing(memory, names, window_bytes) for memory in snapshot.ranks(shape)]
    blocks, objects = snapshot.blocks(shape), {}
    for packing in packings:
        windows, wanted = windows_of(packing, snapshot, names, blocks, is_write=True)
        for window in windows:
            assert objects.keys().isdisjoint(window.names)
            staged = torch.zeros(window.staged_bytes, dtype=torch.uint8)
            window.gather(staged)
            for other in window.others:
                packings[other].take_pieces(window.objects, blocks).place(staged)
            if not window.others:
                pieces = (ctypes.string_at(*piece) for piece in window.list_pieces().tolist())
                assert b"".join(pieces) == staged.numpy().tobytes()
            objects |= zip(window.names, staged.view(len(window.names), -1), strict=True)
    assert set(objects) == set(wanted)
    return objects


@pytest.mark.parametrize("version", [1, 2])
@settings(max_examples=15, deadline=None)
@given(cases())
@with_recipes
def test_every_layout_writes_the_same_pool_objects_once_and_reads_them(version, case):
    snapshot, source, target, num_held, window_bytes = case
    names = names_for(snapshot.layout, "test").in_format(version)
    objects = write_objects(snapshot, source, names, window_bytes)
    for name, plain in write_objects(snapshot, Shape(), names, 1 << 20).items():
        assert objects[name].equal(plain)
    ranks, blocks = snapshot.ranks(target, num_held), snapshot.blocks(target)
    for memory in ranks:
        memory.clear_page_ends(blocks, snapshot.num_tokens)
        packing = Packing(memory, names, window_bytes)
        for window in windows_of(packing, snapshot, names, blocks, False, num_held)[0]:
            window.scatter(torch.stack([objects[name] for name in window.names]))
    assert_equal(ranks, snapshot.ranks(target))

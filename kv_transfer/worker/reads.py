"""Planning a pull: which bytes one rank reads from which of the source's ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cluster_api.keys import CHUNK_TOKENS, floor_to_chunk
from cluster_api.proto.snapshot_pb2 import Offer, Shard
from kv_transfer.layout import Layout, overlap, page_runs


class Cell(NamedTuple):
    """A run of one region's units: tokens for rows, heads for a state."""

    region: int
    units: range
    heads: range
    """The heads that these bytes hold."""
    num_bytes: int


@dataclass(frozen=True)
class Read:
    """One request to Mooncake. Its cells land back to back in a staging buffer."""

    endpoint: str
    cells: list[Cell]
    pieces: list[tuple[int, int]]
    """Remote addresses and lengths."""
    checksums: NDArray[np.uint64]

    @classmethod
    def of_range(cls, endpoint: str, address: int, num_bytes: int) -> "Read":
        """Plain bytes, which the caller checks."""
        cell = Cell(0, range(1), range(1), num_bytes)
        return cls(endpoint, [cell], [(address, num_bytes)], np.empty(0, np.uint64))

    @property
    def num_bytes(self) -> int:
        return sum(cell.num_bytes for cell in self.cells)


def min_window_bytes(layout: Layout) -> int:
    """The least that can be checked: a chunk of rows, or one head."""
    heads = (layout.regions[index].head_bytes for index in layout.states)
    return max(CHUNK_TOKENS * layout.row_bytes(), *heads, 0)


def plan_reads(
    layout: Layout, offer: Offer, rank: int, num_ranks: int, first_row: int, window_bytes: int
) -> list[Read]:
    """What `rank` lacks of this part, given the rows below `first_row`, a chunk's edge."""
    tokens = range(max(first_row, offer.first_row), offer.end_row)
    reads = [
        read
        for source in _row_sources(layout, len(offer.shards), rank, num_ranks)
        for read in _row_reads(layout, offer, source, tokens, window_bytes)
    ]
    if offer.end_row == offer.num_tokens:
        for source in range(len(offer.shards)):
            reads += _state_reads(layout, offer, source, rank, num_ranks, window_bytes)
    return reads


def _row_sources(layout: Layout, num_sources: int, rank: int, num_ranks: int) -> list[int]:
    """Source ranks that cover this rank's heads. Among replicas, each rank has its own first."""
    start = rank * num_sources // num_ranks
    missing = {
        (i, head) for i in layout.rows for head in layout.regions[i].heads_of(rank, num_ranks)
    }
    chosen = []
    for source in (*range(start, num_sources), *range(start)):
        held = {
            (i, h) for i in layout.rows for h in layout.regions[i].heads_of(source, num_sources)
        }
        if missing & held:
            chosen.append(source)
            missing -= held
    return chosen


def _row_reads(
    layout: Layout, offer: Offer, source: int, tokens: range, window_bytes: int
) -> Iterator[Read]:
    shard, num_sources = offer.shards[source], len(offer.shards)
    checksums = np.frombuffer(shard.row_checksums, "<u8")
    step = floor_to_chunk(window_bytes // layout.row_bytes(num_sources))
    for start in range(tokens.start, tokens.stop, step):
        window = range(start, min(start + step, tokens.stop))
        cells, pieces = [], []
        for index in layout.rows:
            region, group = layout.regions[index], offer.groups[shard.groups[index]]
            unit = region.unit_bytes(num_sources)
            cells.append(
                Cell(index, window, region.heads_of(source, num_sources), len(window) * unit)
            )
            for page, rows in page_runs(window, group.block_size):
                address = _address(shard, index, group.block_ids[page])
                pieces.append((address + rows.start * unit, len(rows) * unit))
        first = (start - offer.first_row) // CHUNK_TOKENS
        expected = checksums[first : first - (-len(window) // CHUNK_TOKENS)]
        yield Read(shard.endpoint, cells, _merged(pieces), expected)


def _state_reads(
    layout: Layout, offer: Offer, source: int, rank: int, num_ranks: int, window_bytes: int
) -> Iterator[Read]:
    shard = offer.shards[source]
    checksums = np.frombuffer(shard.state_checksums, "<u8")
    cells: list[Cell] = []
    pieces: list[tuple[int, int]] = []
    positions: list[int] = []
    room, base = window_bytes, 0
    for index in layout.states:
        region = layout.regions[index]
        held = region.heads_of(source, len(offer.shards))
        wanted = overlap(held, region.heads_of(rank, num_ranks))
        address = _address(shard, index, offer.groups[shard.groups[index]].block_ids[0])
        while wanted:
            if room < region.head_bytes:
                yield Read(shard.endpoint, cells, _merged(pieces), checksums[positions])
                cells, pieces, positions, room = [], [], [], window_bytes
            heads = wanted[: room // region.head_bytes]
            wanted, skipped = wanted[len(heads) :], heads.start - held.start
            cells.append(Cell(index, heads, heads, len(heads) * region.head_bytes))
            pieces.append((address + skipped * region.head_bytes, cells[-1].num_bytes))
            positions += range(base + skipped, base + skipped + len(heads))
            room -= cells[-1].num_bytes
        base += len(held)
    if cells:
        yield Read(shard.endpoint, cells, _merged(pieces), checksums[positions])


def _address(shard: Shard, region: int, block_id: int) -> int:
    return shard.addresses[region] + block_id * shard.strides[region]


def _merged(pieces: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join neighbours: Mooncake moves small pieces at a fraction of its rate."""
    merged: list[tuple[int, int]] = []
    for address, length in pieces:
        if merged and sum(merged[-1]) == address:
            merged[-1] = (merged[-1][0], merged[-1][1] + length)
        else:
            merged.append((address, length))
    return merged

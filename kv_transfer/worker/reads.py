"""Planning a pull: which bytes one rank needs from which of the source's ranks."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cluster_api.keys import CHUNK_TOKENS
from cluster_api.proto.snapshot_pb2 import Offer
from kv_transfer.kinds import STATE, CacheKind
from kv_transfer.layout import Layout, Table
from kv_transfer.slices import Slice, Spread, Strand
from kv_transfer.worker.addresses import CacheAddresses
from kv_transfer.worker.runs import Runs, starts_of, table_of


class Content(NamedTuple):
    """What a read brings: one source rank's share of some units of a strand, or heads of states."""

    source: Slice
    runs: Runs
    """One for each region. Their addresses count from the staging buffer's start."""
    strand: Strand | None = None
    units: range = range(0)


@dataclass(frozen=True)
class Read:
    """One request to Mooncake. Its pieces land back to back in a staging buffer."""

    endpoint: str
    pieces: list[tuple[int, int]]
    """Remote addresses and lengths."""

    @classmethod
    def of_range(cls, endpoint: str, address: int, num_bytes: int) -> "Read":
        """Plain bytes, which the caller checks."""
        return cls(endpoint, [(address, num_bytes)])

    @property
    def num_bytes(self) -> int:
        return sum(length for _, length in self.pieces)


@dataclass(frozen=True)
class SnapshotRead(Read):
    content: Content
    checksums: NDArray[np.uint64]
    others: Sequence[int] = ()
    """The other ranks that wait for these bytes."""
    label: Hashable = None
    """The same for the same bytes, whichever replica they come from."""


def chunk_units(kind: CacheKind) -> int:
    """The units that one checksum covers."""
    return CHUNK_TOKENS // kind.unit_tokens


def min_window_bytes(layout: Layout) -> int:
    """The least that can be checked: a chunk of rows, or one head."""
    heads = layout.head_bytes[layout.by_kind.get(STATE, [])].tolist()
    paged = (kind for kind in layout.by_kind if kind != STATE)
    return int(max([0, *heads, *(chunk_units(kind) * layout.unit_bytes(kind) for kind in paged)]))


def plan_reads(
    target: Slice, offer: Offer, first_row: int, window_bytes: int
) -> list[SnapshotRead]:
    """What `target` lacks of this part, given the rows below `first_row`, a chunk's edge."""
    return plan_share(target, [target], offer, first_row, window_bytes, 0)[0]


def plan_share(
    target: Slice,
    members: Sequence[Slice],
    offer: Offer,
    first_row: int,
    window_bytes: int,
    turn: int,
) -> tuple[list[SnapshotRead], list[Hashable]]:
    """What `target` reads if only one of `members` reads each window, and the labels of the rest.

    They all come to the same answer. `turn` says who begins, so that short parts spread too.
    """
    sources, reads, awaited = CacheAddresses.of_offer(target.layout, offer), [], []
    slices, own = [source.slice for source in sources], {}
    needers: dict[Hashable, list[int]] = {}
    for member in members:
        for label, window in _windows_needed(slices, member, offer, first_row, window_bytes):
            needers.setdefault(label, []).append(member.rank)
            if member.rank == target.rank:
                own[label] = window
    loads = Counter[int]()
    for label, ranks in needers.items():
        first = turn % len(ranks)
        reader = min(ranks[first:] + ranks[:first], key=loads.__getitem__)
        loads[reader] += 1
        if reader == target.rank:
            rank, strand, units = own[label]
            read, others = _read_rows(sources[rank], strand, offer, units), set(ranks) - {reader}
            reads.append(replace(read, others=sorted(others), label=label) if others else read)
        elif label in own:
            awaited.append(label)
    if offer.end_row == offer.num_tokens:
        for source in sources:
            reads += _state_reads(source, offer, target, window_bytes)
    return reads, awaited


def _windows_needed(
    sources: list[Slice], target: Slice, offer: Offer, first_row: int, window_bytes: int
) -> Iterator[tuple[Hashable, tuple[int, Strand, range]]]:
    """Each with its label, and the source's rank."""
    for rank, strand in _row_sources(sources, target):
        spreads = _spreads_needed(sources[rank], strand, target)
        heads = sources[rank].first_heads[list(strand.regions)].tobytes()
        for units in _windows(sources[rank], strand, offer, first_row, window_bytes):
            if _has_any(spreads, strand, units):
                label = strand.regions[0], strand.spread.share, heads, units.start
                yield label, (rank, strand, units)


def _row_sources(sources: list[Slice], target: Slice) -> list[tuple[int, Strand]]:
    """Strands that cover the target's heads. Among replicas, each rank has its own first."""
    size, chosen = sources[0].stage_size, []
    start = target.rank % target.stage_size * size // target.stage_size
    covered: set[tuple[int, int, int]] = set()
    for source in sorted(sources, key=lambda each: (each.rank - start) % size):
        firsts, counts = (column.tolist() for column in source.common_heads(target))
        for strand in source.strands:
            held = {(i, firsts[i], strand.spread.share) for i in strand.regions if counts[i]}
            if held - covered:
                chosen.append((source.rank, strand))
                covered |= held
    return chosen


def _spreads_needed(source: Slice, strand: Strand, target: Slice) -> set[Spread]:
    counts = source.common_heads(target)[1]
    return {target.spread_of(index) for index in strand.regions if counts[index]}


def _has_any(spreads: set[Spread], strand: Strand, units: range) -> bool:
    """Whether one of `spreads` has a unit that the strand has among `units`."""
    if Spread() in spreads:
        return True
    indices = strand.spread.within(units)
    positions = strand.spread.positions(np.arange(indices.start, indices.stop))
    return any(spread.has(positions).any() for spread in spreads)


def _windows(
    source: Slice, strand: Strand, offer: Offer, first_row: int, window_bytes: int
) -> Iterator[range]:
    """Whole chunks, of which the source's share fits a window and is not empty."""
    kind, spread, regions = strand
    units = kind.units(range(max(first_row, offer.first_row), offer.end_row), offer.num_tokens)
    room = window_bytes // int(source.unit_bytes[list(regions)].sum())
    while spread.within(units):
        length = int(spread.positions(spread.count(units.start) + room)) - units.start
        length -= length % chunk_units(kind)
        if length <= 0:
            raise ValueError("a window is smaller than a chunk")
        if spread.within(units[:length]):
            yield units[:length]
        units = units[length:]


def _read_rows(source: CacheAddresses, strand: Strand, offer: Offer, units: range) -> SnapshotRead:
    shard, part = offer.shards[source.slice.rank], range(offer.first_row, offer.end_row)
    blocks = [group.block_ids for group in offer.groups]
    remote = source.row_runs(strand, blocks, units, offer.num_tokens)
    regions, indices = np.array(strand.regions), strand.spread.within(units)
    sizes = source.slice.unit_bytes[regions]
    offsets = starts_of(sizes) * len(indices)
    staged = Runs.of(table_of(regions, indices.start, offsets, len(indices), sizes))
    first, chunk = 0, chunk_units(strand.kind)
    for earlier in source.slice.strands[: source.slice.strands.index(strand)]:
        first -= -len(earlier.kind.units(part, offer.num_tokens)) // chunk_units(earlier.kind)
    first += (units.start - strand.kind.units(part, offer.num_tokens).start) // chunk
    checksums = np.frombuffer(shard.row_checksums, "<u8")[first : first - (-len(units) // chunk)]
    content = Content(source.slice, staged, strand, units)
    return SnapshotRead(shard.endpoint, _merged(remote.address, remote.sizes), content, checksums)


def _state_reads(
    source: CacheAddresses, offer: Offer, target: Slice, window_bytes: int
) -> Iterator[SnapshotRead]:
    shard, held = offer.shards[source.slice.rank], source.slice
    firsts, counts = (column[held.states] for column in held.common_heads(target))
    counts = counts * held.is_original[held.states]
    if not counts.any():
        return
    runs = source.state_runs([group.block_ids for group in offer.groups])
    # One entry for each head that is wanted.
    owners = np.repeat(np.arange(len(counts)), counts)
    heads = firsts[owners] + np.arange(len(owners)) - starts_of(counts)[owners]
    skipped, sizes = heads - runs.first_unit[owners], runs.unit_bytes[owners]
    addresses, ends = runs.address[owners] + skipped * sizes, sizes.cumsum()
    numbers = starts_of(runs.num_units)[owners] + skipped
    checksums, start = np.frombuffer(shard.state_checksums, "<u8")[numbers], 0
    while start < len(owners):
        limit = ends[start] - sizes[start] + window_bytes
        part = slice(start, max(start + 1, int(np.searchsorted(ends, limit, "right"))))
        _, edges, lengths = np.unique(owners[part], return_index=True, return_counts=True)
        edges += start
        offsets = starts_of(lengths * sizes[edges])
        staged = Runs(runs.region[owners[edges]], heads[edges], offsets, lengths, sizes[edges])
        pieces = _merged(addresses[edges], staged.sizes)
        yield SnapshotRead(shard.endpoint, pieces, Content(held, staged), checksums[part])
        start = part.stop


def _merged(addresses: Table, sizes: Table) -> list[tuple[int, int]]:
    """Join neighbours: Mooncake moves small pieces at a fraction of its rate."""
    starts = np.flatnonzero(np.append(True, addresses[1:] != (addresses + sizes)[:-1]))
    lengths = np.add.reduceat(sizes, starts)
    return list(zip(addresses[starts].tolist(), lengths.tolist(), strict=True))

"""Where one rank keeps its slice of a snapshot: this rank, or a peer's as its offer tells."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cluster_api.proto import snapshot_pb2 as pb
from kv_transfer.layout import Layout, Table
from kv_transfer.slices import Slice, Split, Spread, Strand
from kv_transfer.worker.runs import Runs, find_strides, join_tables, table_of

Blocks = Sequence[Sequence[int]]
"""For each cache group, the blocks of `CacheKind.pages`."""


class StagedRows(NamedTuple):
    """Rows in a staging buffer."""

    positions: Table
    indices: Table
    """Of each unit in the buffer."""
    period: int
    """Of the spread that the positions come from."""
    addresses: Table
    """For each region of a layout: of the first head to be copied, in the unit with index 0."""
    pitches: Table
    """For each region of a layout: from one unit to the next."""
    object_units: int = 1 << 62
    gap_bytes: int = 0
    """What lies after each `object_units`."""


@dataclass(frozen=True)
class CacheAddresses:
    """Each table has an entry for each region, which is 0 if another stage has it."""

    slice: Slice
    groups: Table
    starts: Table
    """The address of block 0."""
    strides: Table
    page_units: Table

    @classmethod
    def of_offer(cls, layout: Layout, offer: pb.Offer) -> list["CacheAddresses"]:
        given, found = offer.shards[0].split, []
        split = Split(
            given.num_stages or 1, (*given.stages,), (*given.num_shares,), given.interleave or 1
        )
        groups = np.array(offer.shards[0].groups, np.int64)
        page_tokens = np.array([group.block_size for group in offer.groups])[groups]
        unit_tokens = np.array([region.kind.unit_tokens for region in layout.regions])
        page_units = page_tokens // unit_tokens // np.array(split.num_shares or 1)
        for rank, shard in enumerate(offer.shards):
            starts, strides = np.array([shard.addresses, shard.strides], np.int64)
            held = Slice(layout, rank, len(offer.shards), split)
            found.append(cls(held, groups, starts, strides, page_units))
        return found

    def to_shard(self, endpoint: str) -> pb.Shard:
        shard = pb.Shard(
            endpoint=endpoint,
            groups=self.groups.tolist(),
            addresses=self.starts.tolist(),
            strides=self.strides.tolist(),
        )
        if self.slice.split != Split():
            shard.split.CopyFrom(pb.Split(**vars(self.slice.split)))
        return shard

    def state_runs(self, blocks: Blocks) -> Runs:
        own, regions = self.slice, self.slice.states
        ids = np.array([ids[0] if ids else 0 for ids in blocks], np.int64)[self.groups[regions]]
        addresses = self.starts[regions] + ids * self.strides[regions]
        heads = own.first_heads[regions], own.num_heads[regions]
        return Runs(regions, heads[0], addresses, heads[1], own.unit_bytes[regions])

    def row_runs(self, strand: Strand, blocks: Blocks, units: range, num_tokens: int) -> Runs:
        """This rank's share of `units` of the snapshot of `num_tokens`, by region and by page."""
        indices, tables = strand.spread.within(units), []
        for regions, size in self._by_group(strand.regions) if indices else ():
            pages = np.arange(indices.start // size, -(-indices.stop // size))
            firsts = np.maximum(pages * size, indices.start)
            counts = np.minimum(pages * size + size, indices.stop) - firsts
            addresses = self._locate(regions, blocks, firsts, num_tokens)
            unit_bytes = self.slice.unit_bytes[regions]
            tables.append(table_of(regions, firsts, addresses, counts, unit_bytes))
        table = join_tables(tables, len(Runs._fields))
        return Runs.of(table[np.argsort(table[:, 0], kind="stable")])

    def row_copies(
        self,
        regions: Sequence[int] | Table,
        heads: tuple[Table, Table],
        staged: StagedRows,
        blocks: Blocks,
        num_tokens: int,
    ) -> Table:
        """For `copy_units`: into the cache, those of the staged rows that this rank holds.

        `heads` has the first to copy, and their number, for each region of the layout.
        """
        own, tables = self.slice, []
        for members, size in self._by_group(regions):
            spread = self._spread_of(members)
            positions, sources, targets = staged.positions, staged.indices, staged.positions
            if spread.num_shares > 1:
                is_kept = spread.has(positions)
                positions, sources = positions[is_kept], sources[is_kept]
                targets = spread.indices(positions)
            if not len(positions):
                continue
            # Neither ever falls, so their sum changes at each edge of a page or an object.
            objects = sources // staged.object_units
            stretches, periods = targets // size + objects, (staged.period, spread.period)
            firsts, counts, *steps = find_strides(positions, sources, targets, stretches, periods)
            width, pitch = own.layout.head_bytes[members], staged.pitches[members]
            skipped = (heads[0] - own.first_heads)[members] * width
            gaps = objects[firsts] * staged.gap_bytes
            columns = (
                staged.addresses[members] + sources[firsts] * pitch + gaps,
                self._locate(members, blocks, targets[firsts], num_tokens) + skipped,
                counts,
                heads[1][members] * width,
                steps[0] * pitch,
                steps[1] * own.unit_bytes[members],
            )
            tables.append(table_of(*columns))
        return join_tables(tables, 6)

    def first_page(self, region: int, num_tokens: int) -> int:
        """The page that the first of a snapshot's blocks holds."""
        kind, spread = self.slice.layout.regions[region].kind, self.slice.spread_of(region)
        page_tokens = int(self.page_units[region]) * kind.unit_tokens * spread.num_shares
        return kind.pages(num_tokens, page_tokens).start

    def _by_group(self, regions: Sequence[int] | Table) -> Iterator[tuple[Table, int]]:
        """Regions of one kind: a column of those in each cache group, and its units in a page."""
        listed = np.asarray(regions, np.int64)
        groups = self.groups[listed]
        for group in dict.fromkeys(groups.tolist()):
            members = listed[groups == group]
            yield members[:, None], int(self.page_units[members[0]])

    def _spread_of(self, members: Table) -> Spread:
        return self.slice.spread_of(int(members[0, 0]))

    def _locate(self, members: Table, blocks: Blocks, indices: Table, num_tokens: int) -> Table:
        """Addresses, as [region, unit]."""
        first = int(members[0, 0])
        pages, offsets = np.divmod(indices, self.page_units[first])
        ids = blocks[self.groups[first]]
        columns = (pages - self.first_page(first, num_tokens)).tolist()
        starts = self.starts[members] + np.array([ids[c] for c in columns]) * self.strides[members]
        return np.asarray(starts + offsets * self.slice.unit_bytes[members])

"""The checksums that the host tier keeps beside each slot.

They are the terms of an offer's checksums. So a snapshot is offered without reading its bytes, and
the peer checks them against what the cache held before the save.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from cluster_api.proto.snapshot_pb2 import Offer, Shard
from kv_transfer.layout import Table
from kv_transfer.messages import BlockCopy
from kv_transfer.slices import Spread, Strand
from kv_transfer.worker.addresses import CacheAddresses
from kv_transfer.worker.checksums import Sums, add_up_runs, with_key
from kv_transfer.worker.reads import chunk_units
from kv_transfer.worker.runs import Runs, starts_of


class _RowColumns(NamedTuple):
    """One for each chunk that a page of this group may touch."""

    strand: Strand
    group: int
    regions: list[int]
    page_positions: int
    columns: range


class SlotChecksums:
    """Lays out one row of `width` sums for each block. Any thread may call it.

    Each sum has its block's id added, so that what a slot held before never passes.
    """

    def __init__(self, cache: CacheAddresses) -> None:
        self._cache, own, ends = cache, cache.slice, Counter[int]()
        self._state_columns = np.zeros(len(cache.groups), np.int64)
        for region in own.states.tolist():
            self._state_columns[region] = ends[group := int(cache.groups[region])]
            ends[group] += int(own.num_heads[region])
        self._rows: list[_RowColumns] = []
        for strand in own.strands:
            for group in dict.fromkeys(cache.groups[list(strand.regions)].tolist()):
                regions = [each for each in strand.regions if cache.groups[each] == group]
                size = int(cache.page_units[regions[0]]) * strand.spread.num_shares
                columns = range(ends[group], ends[group] + size // chunk_units(strand.kind) + 2)
                self._rows.append(_RowColumns(strand, group, regions, size, columns))
                ends[group] = columns.stop
        self.width = max(ends.values(), default=1)

    def compute(
        self,
        runs: Runs,
        owners: Table,
        copies: Sequence[BlockCopy],
        num_tokens: int,
        device: torch.device,
    ) -> Sums:
        """As [copy, column]. `owners` numbers each run's copy."""
        own, (_, pages, names) = self._cache.slice, _columns_of(copies)
        part, at = _select(runs, owners, own.states)
        part = part._replace(first_unit=own.first_heads[part.region])
        numbers = at * self.width + self._state_columns[part.region]
        found = add_up_runs(part, numbers, 1, len(copies) * self.width, device, Spread())()
        sums: Sums = found.reshape(-1, self.width) + names
        for rows in self._rows:
            (kind, spread, _), (part, at) = rows.strand, _select(runs, owners, rows.regions)
            origin, chunk = kind.units(range(num_tokens), num_tokens).start, chunk_units(kind)
            width = len(rows.columns)
            shift = at * width - self._first_chunks(rows, pages[at], num_tokens)
            numbers = shift * chunk + spread.positions(part.first_unit) - origin
            found = add_up_runs(part, numbers, chunk, len(copies) * width, device, spread)()
            sums[:, rows.columns] += found.reshape(-1, width)
        return sums

    def fill(self, shard: Shard, kept: Sums, copies: Sequence[BlockCopy], offer: Offer) -> None:
        """As `CacheMemory.seal` would, from the rows that were kept for all of a snapshot."""
        own, (groups, pages, names) = self._cache.slice, _columns_of(copies)
        sums, counts, num_tokens = kept - names, own.num_heads[own.states], offer.num_tokens
        copy_of_group = np.zeros(int(self._cache.groups.max()) + 1, np.int64)
        copy_of_group[groups] = np.arange(len(copies))
        at = np.repeat(copy_of_group[self._cache.groups[own.states]], counts)
        shifts = np.repeat(self._state_columns[own.states] - starts_of(counts), counts)
        if offer.end_row == num_tokens:
            of_heads = sums[at, shifts + np.arange(len(at))]
            shard.state_checksums = with_key(of_heads, offer.key).tobytes()
        for strand in own.strands:
            units = strand.kind.units(range(num_tokens), num_tokens)
            offered = strand.kind.units(range(offer.first_row, offer.end_row), num_tokens)
            chunk = chunk_units(strand.kind)
            totals = np.zeros(-(-len(units) // chunk) + self.width, np.uint64)
            for rows in (each for each in self._rows if each.strand == strand):
                (at,) = np.nonzero(groups == rows.group)
                firsts = self._first_chunks(rows, pages[at], num_tokens)[:, None]
                np.add.at(totals, firsts + np.arange(len(rows.columns)), sums[at][:, rows.columns])
            first = (offered.start - units.start) // chunk
            shard.row_checksums += totals[first:][: -(-len(offered) // chunk)].tobytes()

    def _first_chunks(self, rows: _RowColumns, pages: Table, num_tokens: int) -> Table:
        """A window's chunks count from its first row, wherever in a page that is."""
        kind, first_page = rows.strand.kind, self._cache.first_page(rows.regions[0], num_tokens)
        origin = kind.units(range(num_tokens), num_tokens).start
        starts = np.maximum((first_page + pages) * rows.page_positions - origin, 0)
        return np.asarray(starts // chunk_units(kind))


def _columns_of(copies: Sequence[BlockCopy]) -> tuple[Table, Table, Sums]:
    groups, pages, names = np.array([(c.group, c.page, c.host_block) for c in copies], np.int64).T
    return groups, pages, names.astype(np.uint64)[:, None]


def _select(runs: Runs, owners: Table, regions: Table | list[int]) -> tuple[Runs, Table]:
    kept = np.isin(runs.region, regions)
    return Runs(*(column[kept] for column in runs)), owners[kept]

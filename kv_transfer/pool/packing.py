"""Between one rank's cache and the pool's objects, a window at a time.

A window is one table of addresses and, on a GPU, one launch, so it takes little of the GIL.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from torch import Tensor

from kv_transfer.layout import Layout
from kv_transfer.pool.names import POOL_FORMAT, SPAN_TOKENS, ChainLink, ObjectNames, part_name
from kv_transfer.pool.objects import TRAILER_BYTES
from kv_transfer.pool.parts import Family, families
from kv_transfer.worker.memory import Blocks, CacheMemory
from kv_transfer.worker.runs import WORD, Runs, Table, copy_units

_BLANK_TRAILER = np.zeros(TRAILER_BYTES, np.uint8)


@dataclass(frozen=True)
class Window:
    """Objects of one size, which lie back to back when staged, each with room for its trailer."""

    names: list[str]
    size: int
    copies: Table
    """For `copy_units`, into the cache. Each source counts from the window's first byte."""

    @property
    def staged_bytes(self) -> int:
        return len(self.names) * (self.size + TRAILER_BYTES)

    def scatter(self, staged: Tensor) -> None:
        """`staged` is on the cache's device, as for `gather`."""
        copy_units(self._copies_from(staged), staged.device)

    def gather(self, staged: Tensor) -> None:
        copy_units(self._copies_from(staged)[:, [1, 0, 2, 3, 5, 4]], staged.device)

    def list_pieces(self) -> Table:
        """The address and size of each piece in host memory, in the order in which it is staged."""
        source, target, counts, sizes, source_stride, target_stride = self.copies.T
        rows = np.repeat(np.arange(len(counts)), counts)
        units = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        trailers = np.arange(len(self.names)) * (self.size + TRAILER_BYTES) + self.size
        places = np.concatenate([source[rows] + units * source_stride[rows], trailers])
        pieces = _table(target[rows] + units * target_stride[rows], sizes[rows])
        blanks = np.tile([_BLANK_TRAILER.ctypes.data, TRAILER_BYTES], (len(trailers), 1))
        ordered: Table = np.concatenate([pieces, blanks])[np.argsort(places, kind="stable")]
        return ordered

    def _copies_from(self, staged: Tensor) -> Table:
        copies = self.copies.copy()
        copies[:, 0] += staged.data_ptr()
        return copies


def fit_window_bytes(layout: Layout, wanted_bytes: int) -> int:
    """A window holds at least one object."""
    span = SPAN_TOKENS[POOL_FORMAT]
    largest = max(each.head_bytes * (1 if each.is_state else span) for each in families(layout))
    return max(wanted_bytes - wanted_bytes % WORD, largest + TRAILER_BYTES)


class Packing:
    """Cuts a snapshot into windows. A writer skips heads of which an earlier rank has a replica."""

    def __init__(self, memory: CacheMemory, names: ObjectNames, window_bytes: int) -> None:
        self._memory, self._names = memory, names
        self._families = families(memory.layout)
        self._window_bytes = fit_window_bytes(memory.layout, window_bytes)
        self._widths = np.array([region.head_bytes for region in memory.layout.regions], np.int64)
        self._offsets = np.zeros_like(self._widths)
        """For each region, where it lies within one unit of its family's objects."""
        for family in self._families:
            widths = self._widths[family.regions]
            self._offsets[family.regions] = widths.cumsum() - widths

    def state_windows(self, end: ChainLink, blocks: Blocks, is_write: bool) -> Iterator[Window]:
        for family in (family for family in self._families if family.is_state):
            heads, stride = self._heads(family, is_write), family.head_bytes + TRAILER_BYTES
            runs, step = _of(family, self._memory.state_runs(blocks)), self._window_bytes // stride
            for first in range(0, len(heads), step):
                parts = [part_name(True, family.num_heads, h) for h in heads[first : first + step]]
                source, target = self._offsets[runs.region], runs.address + first * runs.unit_bytes
                copies = _table(
                    source, target, len(parts), runs.unit_bytes, stride, runs.unit_bytes
                )
                yield Window([self._names.of(p, end) for p in parts], family.head_bytes, copies)

    def row_windows(
        self, links: Sequence[ChainLink], blocks: Blocks, is_write: bool, first_row: int = 0
    ) -> Iterator[Window]:
        """Rows below `first_row` are left alone: their pages may be another request's too."""
        span = self._names.span_tokens
        for family in (family for family in self._families if not family.is_state):
            heads = self._heads(family, is_write)
            if not (heads and links):
                continue
            tokens = range(first_row, links[-1].num_tokens)
            runs = _of(family, self._memory.row_runs(blocks, tokens))
            for length, alike in groupby(links, lambda link: link.num_tokens % span or span):
                group, size = list(alike), length * family.head_bytes
                step = self._window_bytes // (size + TRAILER_BYTES)
                for batch in (group[first : first + step] for first in range(0, len(group), step)):
                    starts = np.array([link.num_tokens - length for link in batch], np.int64)
                    for own, head in enumerate(heads):
                        part = part_name(False, family.num_heads, head)
                        copies = self._row_copies(family, runs, starts, length, own)
                        yield Window([self._names.of(part, link) for link in batch], size, copies)

    def written_row_parts(self) -> list[str]:
        return [
            part_name(False, family.num_heads, head)
            for family in self._families
            if not family.is_state
            for head in self._heads(family, is_write=True)
        ]

    def _row_copies(
        self, family: Family, runs: Runs, starts: Table, length: int, own: int
    ) -> Table:
        """One copy for each overlap of a run with an object, which has `length` rows."""
        ends = runs.first_unit + runs.num_units
        (near,) = np.nonzero((ends > starts[0]) & (runs.first_unit < starts[-1] + length))
        firsts = np.maximum(runs.first_unit[near], starts[:, None])
        counts = np.minimum(ends[near], starts[:, None] + length) - firsts
        overlaps = objects, columns = np.nonzero(counts > 0)
        region, first_unit, address, _, unit_bytes = (column[near[columns]] for column in runs)
        pitch, widths, firsts = family.head_bytes, self._widths[region], firsts[overlaps]
        source = objects * (length * pitch + TRAILER_BYTES) + self._offsets[region]
        source += (firsts - starts[objects]) * pitch
        target = address + (firsts - first_unit) * unit_bytes + own * widths
        return _table(source, target, counts[overlaps], widths, pitch, unit_bytes)

    def _heads(self, family: Family, is_write: bool) -> range:
        memory = self._memory
        region = memory.layout.regions[family.regions[0]]
        heads = region.heads_of(memory.rank, memory.num_ranks)
        is_replica = memory.rank > 0 and heads == region.heads_of(memory.rank - 1, memory.num_ranks)
        return range(0) if is_write and is_replica else heads


def _of(family: Family, runs: Runs) -> Runs:
    is_own = np.isin(runs.region, family.regions)
    return Runs(*(column[is_own] for column in runs))


def _table(*columns: Table | int) -> Table:
    return np.stack(np.broadcast_arrays(*columns), 1)

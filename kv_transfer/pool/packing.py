"""Between one rank's cache and the pool's objects, a window at a time.

A window is one table of addresses and, on a GPU, one launch, so it takes little of the GIL. An
object has every layer and token, so under pipeline or context parallelism several ranks hold
pieces of it. They take turns at writing such objects, and fetch the other pieces for them.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kv_transfer.kinds import STATE
from kv_transfer.layout import Layout, Table
from kv_transfer.pool.names import ChainLink, ObjectNames
from kv_transfer.pool.objects import TRAILER_BYTES
from kv_transfer.pool.parts import SPAN, Family, families
from kv_transfer.slices import Slice
from kv_transfer.worker.addresses import Blocks, StagedRows
from kv_transfer.worker.copies import REVERSED, copy_units
from kv_transfer.worker.memory import CacheMemory
from kv_transfer.worker.runs import WORD, starts_of, table_of

_BLANK_TRAILER = np.zeros(TRAILER_BYTES, np.uint8)


class Objects(NamedTuple):
    """Some objects of one size, in terms that every rank of an engine understands."""

    family: int
    heads: range
    """Of a state, one for each object. Of rows, the one of them all."""
    num_tokens: int
    starts: Sequence[int] = ()
    """Of rows: each object's first unit."""
    length: int = 1
    first_unit: int = 0
    """Units below it are left alone: their pages may be another request's too."""


class Pieces(NamedTuple):
    """One rank's bytes of a window, back to back."""

    copies: Table
    """Into the window. Sources count from the start of `data`, and targets from the window's."""
    data: bytes

    def place(self, staged: Tensor) -> None:
        """`staged` is in host memory."""
        source = np.frombuffer(self.data, np.uint8)
        moved = self.copies + np.array([source.ctypes.data, staged.data_ptr(), 0, 0, 0, 0])
        copy_units(moved, staged.device)


@dataclass(frozen=True)
class Window:
    """Objects of one size, which lie back to back when staged, each with room for its trailer."""

    names: list[str]
    size: int
    copies: Table
    """For `copy_units`, into the cache. Each source counts from the window's first byte."""
    objects: Objects | None = None
    others: Sequence[int] = ()
    """The other ranks that hold pieces of it, or in a read, that wait for it."""

    @property
    def staged_bytes(self) -> int:
        return len(self.names) * (self.size + TRAILER_BYTES)

    def scatter(self, staged: Tensor) -> None:
        """`staged` is on the cache's device, as for `gather`."""
        copy_units(self._copies_from(staged), staged.device)

    def gather(self, staged: Tensor) -> None:
        copy_units(self._copies_from(staged)[:, REVERSED], staged.device)

    def list_pieces(self) -> Table:
        """The address and size of each piece in host memory, in the order in which it is staged."""
        source, target, counts, sizes, source_stride, target_stride = self.copies.T
        rows = np.repeat(np.arange(len(counts)), counts)
        units = np.arange(len(rows)) - starts_of(counts)[rows]
        trailers = np.arange(len(self.names)) * (self.size + TRAILER_BYTES) + self.size
        places = np.concatenate([source[rows] + units * source_stride[rows], trailers])
        pieces = table_of(target[rows] + units * target_stride[rows], sizes[rows])
        blanks = np.tile([_BLANK_TRAILER.ctypes.data, TRAILER_BYTES], (len(trailers), 1))
        ordered: Table = np.concatenate([pieces, blanks])[np.argsort(places, kind="stable")]
        return ordered

    def _copies_from(self, staged: Tensor) -> Table:
        copies = self.copies.copy()
        copies[:, 0] += staged.data_ptr()
        return copies


def fit_window_bytes(layout: Layout, wanted_bytes: int) -> int:
    """A window holds at least one object."""
    largest = max(family.max_object_bytes for family in families(layout))
    return max(wanted_bytes - wanted_bytes % WORD, largest + TRAILER_BYTES)


class Packing:
    """Cuts a snapshot into the windows that one rank reads, or writes."""

    def __init__(self, memory: CacheMemory, names: ObjectNames, window_bytes: int) -> None:
        self._memory, self._names, self._own = memory, names, memory.slice
        self._families = families(memory.layout)
        self._window_bytes = fit_window_bytes(memory.layout, window_bytes)
        self._offsets = np.zeros_like(memory.layout.head_bytes)
        """For each region, where it lies within one unit of its family's objects."""
        for family in self._families:
            self._offsets[family.regions] = starts_of(memory.layout.head_bytes[family.regions])
        self._writers = [self._find_writers(family) for family in self._families]

    def state_windows(self, end: ChainLink, blocks: Blocks, is_write: bool) -> Iterator[Window]:
        """All that serves only the position `end`: recurrent states and sliding windows."""
        for index, family in enumerate(self._families):
            heads = _heads_of(self._own, family)
            if family.kind == STATE:
                step = self._window_bytes // (family.head_bytes + TRAILER_BYTES)
                for turn, first in enumerate(range(0, len(heads), step)):
                    if self._is_own(index, turn, is_write):
                        batch = heads[first : first + step]
                        names = [self._names.of(family.part(head), end) for head in batch]
                        objects = Objects(index, batch, end.num_tokens)
                        yield self._window(names, objects, blocks, is_write)
            elif not family.kind.is_prefix:
                tokens = family.kind.tokens(end.num_tokens)
                for head in heads:
                    for turn, part in enumerate(family.parts(head)):
                        if self._is_own(index, turn, is_write):
                            span, one = tokens[turn * SPAN :][:SPAN], range(head, head + 1)
                            objects = Objects(index, one, end.num_tokens, [span.start], len(span))
                            names = [self._names.of(part, end)]
                            yield self._window(names, objects, blocks, is_write)

    def row_windows(
        self, links: Sequence[ChainLink], blocks: Blocks, is_write: bool, first_row: int = 0
    ) -> Iterator[Window]:
        """Rows below `first_row` are left alone."""
        span = self._names.span_tokens
        for index, family, own_links in self._row_links(links, is_write):
            unit = family.kind.unit_tokens
            for num_rows, alike in groupby(own_links, lambda link: link.num_tokens % span or span):
                group, length = list(alike), -(-num_rows // unit)
                step = self._window_bytes // (length * family.head_bytes + TRAILER_BYTES)
                for batch in (group[first : first + step] for first in range(0, len(group), step)):
                    starts = [(link.num_tokens - num_rows) // unit for link in batch]
                    place = batch[-1].num_tokens, starts, length, first_row // unit
                    for head in _heads_of(self._own, family):
                        names = [self._names.of(family.part(head), link) for link in batch]
                        objects = Objects(index, range(head, head + 1), *place)
                        yield self._window(names, objects, blocks, is_write)

    def share_out(
        self, windows: Iterable[Window], members: Sequence[Slice], first: int, awaited: list[str]
    ) -> Iterator[Window]:
        """Those that this rank reads, if `members` with the same heads take turns from `first` on.

        The first name of each other window is added to `awaited`.
        """
        sharers = [self._with_own_heads(members, family) for family in self._families]
        turns = [count(first) for _ in self._families]
        for window in windows:
            assert window.objects is not None
            ranks, turn = sharers[window.objects.family], next(turns[window.objects.family])
            if ranks[turn % len(ranks)] == self._own.rank:
                yield replace(window, others=[rank for rank in ranks if rank != self._own.rank])
            else:
                awaited.append(window.names[0])

    def window_of(self, objects: Objects, blocks: Blocks) -> Window:
        """For `scatter` alone."""
        return self._window([], objects, blocks, is_write=False)

    def written_rows(self, links: Sequence[ChainLink]) -> dict[str, ChainLink]:
        """The objects of rows that are this rank's to write, by name."""
        return {
            self._names.of(family.part(head), link): link
            for _, family, own_links in self._row_links(links, is_write=True)
            for link in own_links
            for head in _heads_of(self._own, family)
        }

    def take_pieces(self, objects: Objects, blocks: Blocks) -> Pieces:
        """For the rank that writes these objects. Waits for the current stream."""
        staged, cached, counts, sizes, staged_stride, cached_stride = self._copies(
            objects, blocks, is_write=True
        ).T
        device, offsets = self._memory.device, starts_of(counts * sizes)
        packed = torch.empty(int((counts * sizes).sum()), dtype=torch.uint8, device=device)
        targets = offsets + packed.data_ptr()
        copy_units(table_of(cached, targets, counts, sizes, cached_stride, sizes), device)
        copies = table_of(offsets, staged, counts, sizes, sizes, staged_stride)
        return Pieces(copies, packed.cpu().numpy().tobytes())

    def _row_links(
        self, links: Sequence[ChainLink], is_write: bool
    ) -> Iterator[tuple[int, Family, list[ChainLink]]]:
        span = self._names.span_tokens
        for index, family in enumerate(self._families):
            if family.kind.is_prefix:
                own = [
                    e for e in links if self._is_own(index, (e.num_tokens - 1) // span, is_write)
                ]
                yield index, family, own

    def _is_own(self, family: int, turn: int, is_write: bool) -> bool:
        writers = self._writers[family]
        return not is_write or (bool(writers) and writers[turn % len(writers)] == self._own.rank)

    def _find_writers(self, family: Family) -> list[int]:
        """The ranks that hold this rank's heads of a family, without replicas."""
        originals = (each for each in self._own.of_ranks if each.is_original[family.regions].any())
        return self._with_own_heads(originals, family)

    def _with_own_heads(self, slices: Iterable[Slice], family: Family) -> list[int]:
        heads = _heads_of(self._own, family)
        return [each.rank for each in slices if _heads_of(each, family) == heads]

    def _window(self, names: list[str], objects: Objects, blocks: Blocks, is_write: bool) -> Window:
        size = objects.length * self._families[objects.family].head_bytes
        writers = self._writers[objects.family] if is_write else ()
        others = [rank for rank in writers if rank != self._own.rank]
        return Window(names, size, self._copies(objects, blocks, is_write), objects, others)

    def _copies(self, objects: Objects, blocks: Blocks, is_write: bool) -> Table:
        family, own, cache = self._families[objects.family], self._own, self._memory.addresses
        regions = np.array(family.regions)
        regions = regions[own.is_original[regions] if is_write else own.num_heads[regions] > 0]
        if family.kind == STATE:
            runs, stride = cache.state_runs(blocks), family.head_bytes + TRAILER_BYTES
            chosen = np.searchsorted(runs.region, regions)
            _, first, address, _, size = (each[chosen] for each in runs)
            target = address + (objects.heads.start - first) * size
            return table_of(self._offsets[regions], target, len(objects.heads), size, stride, size)
        positions = np.add.outer(np.array(objects.starts), np.arange(objects.length)).ravel()
        indices, ones = np.flatnonzero(positions >= objects.first_unit), np.ones_like(self._offsets)
        place = self._offsets, ones * family.head_bytes, objects.length, TRAILER_BYTES
        staged = StagedRows(positions[indices], indices, 1, *place)
        heads = ones * objects.heads.start, ones
        return cache.row_copies(regions, heads, staged, blocks, objects.num_tokens)


def _heads_of(held: Slice, family: Family) -> range:
    first = int(held.first_heads[family.regions[0]])
    return range(first, first + int(held.num_heads[family.regions].max()))

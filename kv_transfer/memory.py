"""One rank's cache, addressed by region, token and head."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cluster_api.proto.snapshot_pb2 import Shard
from kv_transfer.checksums import Span, Sums, row_checksums, state_checksums
from kv_transfer.layout import Layout, overlap, page_runs
from kv_transfer.reads import Cell

Blocks = Sequence[Sequence[int]]
"""For each cache group: its pages from the first token on, or the one block with its state."""


@dataclass(frozen=True)
class CacheMemory:
    layout: Layout
    rank: int
    num_ranks: int
    views: list[Tensor]
    """For each region, its bytes as [block, unit, byte]."""
    groups: list[int]
    """For each region, the cache group whose blocks it uses."""

    @property
    def device(self) -> torch.device:
        return self.views[0].device

    def allocations(self) -> dict[int, int]:
        """The address and size of each allocation behind the views."""
        storages = (view.untyped_storage() for view in self.views)
        return {storage.data_ptr(): storage.nbytes() for storage in storages}

    def row_spans(self, blocks: Blocks, tokens: range) -> list[Span]:
        """Views of the cache, by region and then by page."""
        return [
            Span(
                index, page * view.shape[1] + rows.start, view[pages[page], rows.start : rows.stop]
            )
            for index in self.layout.rows
            for view, pages in [(self.views[index], blocks[self.groups[index]])]
            for page, rows in page_runs(tokens, view.shape[1])
        ]

    def state_spans(self, blocks: Blocks) -> list[Span]:
        return [
            Span(index, self._heads(index).start, self.views[index][blocks[self.groups[index]][0]])
            for index in self.layout.states
        ]

    def seal(self, endpoint: str, blocks: Blocks, tokens: range, key: bytes | None) -> Shard:
        """Describe these rows, and the state if `key` names it. Waits for queued GPU work."""
        states = b"" if key is None else state_checksums(self.state_spans(blocks), key).tobytes()
        return Shard(
            endpoint=endpoint,
            groups=self.groups,
            addresses=[view.data_ptr() for view in self.views],
            strides=[view.stride(0) for view in self.views],
            row_checksums=row_checksums(self.row_spans(blocks, tokens), tokens).tobytes(),
            state_checksums=states,
        )

    def checksums_of(self, cells: Sequence[Cell], staged: Tensor, key: bytes) -> Sums:
        """Of cells that lie back to back in `staged`: all rows of one range, or all states."""
        spans = _staged_spans(cells, staged)
        if self.layout.regions[cells[0].region].is_state:
            return state_checksums(spans, key)
        return row_checksums(spans, cells[0].units)

    def scatter(self, cells: Sequence[Cell], staged: Tensor, blocks: Blocks) -> None:
        """Write this rank's heads of the staged cells into `blocks`."""
        for cell, (index, _, data) in zip(cells, _staged_spans(cells, staged), strict=True):
            view, pages = self.views[index], blocks[self.groups[index]]
            region, own = self.layout.regions[index], self._heads(index)
            heads = overlap(own, cell.heads)
            if not heads:
                continue
            if region.is_state:
                view[pages[0], _within(heads, own)].copy_(data[_within(heads, cell.heads)])
                continue
            columns = _within(heads, own, region.head_bytes)
            data = data[:, _within(heads, cell.heads, region.head_bytes)]
            for page, rows in page_runs(cell.units, view.shape[1]):
                view[pages[page], rows.start : rows.stop, columns].copy_(data[: len(rows)])
                data = data[len(rows) :]

    def copy_rows(self, source: Blocks, target: Blocks, tokens: range) -> None:
        if not tokens:
            return
        pairs = zip(self.row_spans(source, tokens), self.row_spans(target, tokens), strict=True)
        for old, new in pairs:
            new.data.copy_(old.data)

    def clear_page_ends(self, blocks: Blocks, num_tokens: int) -> None:
        """Kernels read whole pages and mask afterwards, which a stale NaN survives."""
        for index in self.layout.rows:
            page, used = divmod(num_tokens, self.views[index].shape[1])
            if used:
                self.views[index][blocks[self.groups[index]][page], used:].zero_()

    def _heads(self, index: int) -> range:
        return self.layout.regions[index].heads_of(self.rank, self.num_ranks)


def _staged_spans(cells: Sequence[Cell], staged: Tensor) -> list[Span]:
    spans, offset = [], 0
    for cell in cells:
        data = staged[offset : offset + cell.num_bytes].view(len(cell.units), -1)
        spans.append(Span(cell.region, cell.units.start, data))
        offset += cell.num_bytes
    return spans


def _within(part: range, whole: range, scale: int = 1) -> slice:
    return slice((part.start - whole.start) * scale, (part.stop - whole.start) * scale)

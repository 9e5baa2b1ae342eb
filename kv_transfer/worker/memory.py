"""One rank's cache, addressed by region, token and head."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cluster_api.proto.snapshot_pb2 import Shard
from kv_transfer.layout import Layout, overlap, page_runs
from kv_transfer.worker.checksums import Sums, row_checksums, state_checksums
from kv_transfer.worker.reads import Cell
from kv_transfer.worker.runs import Runs, Table, copy_units

Blocks = Sequence[Sequence[int]]
"""For each cache group: its pages from the first token on, or the one block with its state."""


class _Geometry(NamedTuple):
    address: int
    block_stride: int
    num_units: int
    unit_bytes: int


@dataclass(frozen=True)
class CacheMemory:
    """Views of the tensors that vLLM owns. It keeps no state, so any thread may call it.

    It works on the calling thread's stream. The caller must keep the blocks from being reused.
    """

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

    def row_runs(self, blocks: Blocks, tokens: range) -> Runs:
        """By region, and then by page."""
        pages_of: dict[int, Table] = {}
        tables = []
        for index in self.layout.rows:
            (address, stride, size, unit), group = self._geometry[index], self.groups[index]
            if group not in pages_of:
                runs = page_runs(tokens, size)
                rows = [(blocks[group][p], p * size + r.start, r.start, len(r)) for p, r in runs]
                pages_of[group] = np.array(rows, np.int64).reshape(-1, 4).T
            ids, firsts, offsets, counts = pages_of[group]
            addresses = address + ids * stride + offsets * unit
            tables.append(np.stack(np.broadcast_arrays(index, firsts, addresses, counts, unit), 1))
        return Runs.of(np.concatenate(tables) if tables else [])

    def state_runs(self, blocks: Blocks) -> Runs:
        return Runs.of(
            [
                (i, self._heads(i).start, address + blocks[self.groups[i]][0] * stride, size, unit)
                for i in self.layout.states
                for address, stride, size, unit in [self._geometry[i]]
            ]
        )

    def seal(self, endpoint: str, blocks: Blocks, tokens: range, key: bytes | None) -> Shard:
        """Describe these rows, and the state if `key` names it. Waits for queued GPU work."""
        shard = Shard(
            endpoint=endpoint,
            groups=self.groups,
            addresses=[each.address for each in self._geometry],
            strides=[each.block_stride for each in self._geometry],
        )
        if key is not None:
            sums = state_checksums(self.state_runs(blocks), key, self.device)
            shard.state_checksums = sums.tobytes()
        sums = row_checksums(self.row_runs(blocks, tokens), tokens, self.device)
        shard.row_checksums = sums.tobytes()
        return shard

    def checksums_of(self, cells: Sequence[Cell], staged: Tensor, key: bytes) -> Sums:
        """Of cells that lie back to back in `staged`: all rows of one range, or all states."""
        runs = Runs.of(_staged_runs(cells, staged))
        if self.layout.regions[cells[0].region].is_state:
            return state_checksums(runs, key, self.device)
        return row_checksums(runs, cells[0].units, self.device)

    def scatter(self, cells: Sequence[Cell], staged: Tensor, blocks: Blocks) -> None:
        """Write this rank's heads of the staged cells into `blocks`."""
        copies = []
        for cell, (index, _, source, _, pitch) in zip(
            cells, _staged_runs(cells, staged), strict=True
        ):
            region, own = self.layout.regions[index], self._heads(index)
            if not (heads := overlap(own, cell.heads)):
                continue
            target, stride, size, unit = self._geometry[index]
            pages = blocks[self.groups[index]]
            source += (heads.start - cell.heads.start) * region.head_bytes
            target += (heads.start - own.start) * region.head_bytes
            if region.is_state:
                copies.append((source, target + pages[0] * stride, len(heads), unit, pitch, unit))
                continue
            for page, rows in page_runs(cell.units, size):
                at = target + pages[page] * stride + rows.start * unit
                copies.append((source, at, len(rows), len(heads) * region.head_bytes, pitch, unit))
                source += len(rows) * pitch
        copy_units(np.array(copies, np.int64), self.device)

    def copy_rows(self, source: Blocks, target: Blocks, tokens: range) -> None:
        if tokens:
            old, new = self.row_runs(source, tokens), self.row_runs(target, tokens)
            columns = old.address, new.address, new.num_units, *[new.unit_bytes] * 3
            copy_units(np.stack(columns, 1), self.device)

    def clear_page_ends(self, blocks: Blocks, num_tokens: int) -> None:
        """Kernels read whole pages and mask afterwards, which a stale NaN survives."""
        for index in self.layout.rows:
            page, used = divmod(num_tokens, self.views[index].shape[1])
            if used:
                self.views[index][blocks[self.groups[index]][page], used:].zero_()

    def _heads(self, index: int) -> range:
        return self.layout.regions[index].heads_of(self.rank, self.num_ranks)

    @cached_property
    def _geometry(self) -> list[_Geometry]:
        return [_Geometry(view.data_ptr(), view.stride(0), *view.shape[1:]) for view in self.views]


def _staged_runs(cells: Sequence[Cell], staged: Tensor) -> list[tuple[int, int, int, int, int]]:
    runs, address = [], staged.data_ptr()
    for region, units, _, num_bytes in cells:
        runs.append((region, units.start, address, len(units), num_bytes // len(units)))
        address += num_bytes
    return runs

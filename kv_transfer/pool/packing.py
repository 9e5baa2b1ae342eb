"""Between one rank's cache and the pool's objects, a window at a time.

A window costs a few torch calls for each layer, whatever its size, so little of the GIL.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cluster_api.keys import CHUNK_TOKENS
from kv_transfer.pool.names import ChainLink, ObjectNames, part_name
from kv_transfer.pool.objects import TRAILER_BYTES
from kv_transfer.pool.parts import families
from kv_transfer.worker.memory import Blocks, CacheMemory

_WORD = 8  # indexing by words is many times faster than by bytes


@dataclass(frozen=True)
class StateWindow:
    """Neighbouring heads of a state."""

    names: list[str]
    size: int
    views: list[Tensor]
    heads: slice

    def gather(self) -> Tensor:
        return torch.cat([view[self.heads] for view in self.views], dim=1)

    def scatter(self, packed: Tensor) -> None:
        columns = packed.split([view.shape[1] for view in self.views], dim=1)
        for view, column in zip(self.views, columns, strict=True):
            view[self.heads].copy_(column)


@dataclass(frozen=True)
class RowWindow:
    """Chunks of equal length, of one head's rows."""

    names: list[str]
    size: int
    views: list[tuple[Tensor, int]]
    """Each region's [block, token, word], and its cache group."""
    tokens: np.ndarray
    blocks: Blocks

    def gather(self) -> Tensor:
        rows = torch.cat([view[places] for view, places in self._places()], dim=1)
        return rows.view(len(self.names), -1)

    def scatter(self, packed: Tensor) -> None:
        widths = [view.shape[2] for view, _ in self.views]
        columns = packed.reshape(len(self.tokens), -1).split(widths, dim=1)
        for (view, places), column in zip(self._places(), columns, strict=True):
            view[places] = column

    def _places(self) -> Iterator[tuple[Tensor, tuple[Tensor, ...]]]:
        by_group: dict[int, tuple[Tensor, ...]] = {}
        for view, group in self.views:
            if group not in by_group:
                pages, rows = np.divmod(self.tokens, view.shape[1])
                places = np.stack([np.asarray(self.blocks[group])[pages], rows])
                by_group[group] = torch.from_numpy(places).to(view.device).unbind()
            yield view, by_group[group]


Window = StateWindow | RowWindow


class Packing:
    """Windows hold [object, word]. A writer skips heads of which an earlier rank has a replica."""

    def __init__(self, memory: CacheMemory, names: ObjectNames, window_bytes: int) -> None:
        self._memory, self._names = memory, names
        self._families = families(memory.layout)
        largest = max(f.head_bytes * (1 if f.is_state else CHUNK_TOKENS) for f in self._families)
        self.window_bytes = max(window_bytes - window_bytes % _WORD, largest + TRAILER_BYTES)

    def state_windows(
        self, end: ChainLink, blocks: Blocks, is_write: bool
    ) -> Iterator[StateWindow]:
        memory = self._memory
        for family in (family for family in self._families if family.is_state):
            heads = self._heads(family.regions[0], is_write)
            views = [
                memory.views[index][blocks[memory.groups[index]][0]].view(torch.int64)
                for index in family.regions
            ]
            step = self.window_bytes // (family.head_bytes + TRAILER_BYTES)
            for first in range(0, len(heads), step):
                own = slice(first, first + step)
                parts = (part_name(True, family.num_heads, head) for head in heads[own])
                names = [self._names.of(part, end) for part in parts]
                yield StateWindow(names, family.head_bytes, views, own)

    def row_windows(
        self, links: Sequence[ChainLink], blocks: Blocks, is_write: bool
    ) -> Iterator[RowWindow]:
        memory = self._memory
        whole = [link for link in links if link.num_tokens % CHUNK_TOKENS == 0]
        for family in (family for family in self._families if not family.is_state):
            step = self.window_bytes // (CHUNK_TOKENS * family.head_bytes + TRAILER_BYTES)
            runs = [whole[first : first + step] for first in range(0, len(whole), step)]
            runs += [[link] for link in links if link.num_tokens % CHUNK_TOKENS]
            for own, head in enumerate(self._heads(family.regions[0], is_write)):
                views = [(self._head_rows(i, own), memory.groups[i]) for i in family.regions]
                part = part_name(False, family.num_heads, head)
                for run in runs:
                    length = run[0].num_tokens % CHUNK_TOKENS or CHUNK_TOKENS
                    ends = np.array([link.num_tokens for link in run])
                    tokens = (ends[:, None] + np.arange(-length, 0)).ravel()
                    names = [self._names.of(part, link) for link in run]
                    yield RowWindow(names, length * family.head_bytes, views, tokens, blocks)

    def written_row_parts(self) -> list[str]:
        return [
            part_name(False, family.num_heads, head)
            for family in self._families
            if not family.is_state
            for head in self._heads(family.regions[0], is_write=True)
        ]

    def _head_rows(self, index: int, own: int) -> Tensor:
        width = self._memory.layout.regions[index].head_bytes
        return self._memory.views[index][:, :, own * width : (own + 1) * width].view(torch.int64)

    def _heads(self, index: int, is_write: bool) -> range:
        memory = self._memory
        region = memory.layout.regions[index]
        heads = region.heads_of(memory.rank, memory.num_ranks)
        is_replica = memory.rank > 0 and heads == region.heads_of(memory.rank - 1, memory.num_ranks)
        return range(0) if is_write and is_replica else heads

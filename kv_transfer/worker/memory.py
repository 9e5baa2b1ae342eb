"""One rank's cache, addressed by region, token and head."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cluster_api.proto.snapshot_pb2 import Shard
from kv_transfer.layout import Layout
from kv_transfer.messages import LateShard
from kv_transfer.slices import Slice, Split
from kv_transfer.worker.addresses import Blocks, CacheAddresses, StagedRows
from kv_transfer.worker.checksums import Sums, row_checksums, state_checksums
from kv_transfer.worker.copies import copy_units
from kv_transfer.worker.reads import Content
from kv_transfer.worker.runs import table_of


@dataclass(frozen=True)
class CacheMemory:
    """Views of the tensors that vLLM owns. It keeps no state, so any thread may call it.

    It works on the calling thread's stream. The caller must keep the blocks from being reused.
    """

    layout: Layout
    rank: int
    num_ranks: int
    """Over all stages, as is `rank`."""
    views: list[Tensor]
    """For each region, its bytes as [block, unit, byte]. Empty if another stage has it."""
    groups: list[int]
    """For each region, the cache group whose blocks it uses."""
    split: Split = Split()  # noqa: RUF009

    @property
    def device(self) -> torch.device:
        return self.views[0].device

    @cached_property
    def slice(self) -> Slice:
        return Slice(self.layout, self.rank, self.num_ranks, self.split)

    @cached_property
    def addresses(self) -> CacheAddresses:
        rows = [(view.data_ptr(), view.stride(0), view.shape[1]) for view in self.views]
        columns = np.array(rows, np.int64).T * (self.slice.num_heads > 0)
        return CacheAddresses(self.slice, np.array(self.groups, np.int64), *columns)

    def allocations(self) -> dict[int, int]:
        """The address and size of each allocation behind the views."""
        storages = (view.untyped_storage() for view in self.views if view.numel())
        return {storage.data_ptr(): storage.nbytes() for storage in storages}

    def seal(self, endpoint: str, blocks: Blocks, tokens: range, key: bytes | None) -> LateShard:
        """Describe these rows, and the rest if `key` names it, as queued work will leave them."""
        shard, of_states, of_rows = self.addresses.to_shard(endpoint), [], []
        if key is not None:
            of_states.append(state_checksums(self.addresses.state_runs(blocks), key, self.device))
        for strand in self.slice.strands:
            if strand.kind.is_prefix or key is not None:
                units = strand.kind.units(tokens, tokens.stop)
                runs = self.addresses.row_runs(strand, blocks, units, tokens.stop)
                of_rows.append(row_checksums(runs, strand, units, self.device))

        def finish() -> Shard:
            shard.state_checksums = b"".join(sums().tobytes() for sums in of_states)
            shard.row_checksums = b"".join(sums().tobytes() for sums in of_rows)
            return shard

        return LateShard(finish)

    def checksums_of(self, content: Content, staged: Tensor, key: bytes) -> Sums:
        runs = content.runs._replace(address=content.runs.address + staged.data_ptr())
        if content.strand is None:
            return state_checksums(runs, key, self.device)()
        return row_checksums(runs, content.strand, content.units, self.device)()

    def scatter(self, content: Content, staged: Tensor, blocks: Blocks, num_tokens: int) -> None:
        """Write what this rank holds of the staged bytes into `blocks`."""
        source, runs, strand, units = content
        starts, own = runs.address + staged.data_ptr(), self.slice
        if strand is None:
            held, size = self.addresses.state_runs(blocks), runs.unit_bytes
            targets = held.address[np.searchsorted(held.region, runs.region)]
            targets += (runs.first_unit - own.first_heads[runs.region]) * size
            copy_units(table_of(starts, targets, runs.num_units, size, size, size), self.device)
            return
        heads, indices = own.common_heads(source), strand.spread.within(units)
        addresses = (heads[0] - source.first_heads) * self.layout.head_bytes
        addresses[runs.region] += starts
        numbers = np.arange(len(indices))
        positions = strand.spread.positions(numbers + indices.start)
        rows = StagedRows(positions, numbers, strand.spread.period, addresses, source.unit_bytes)
        regions = runs.region[heads[1][runs.region] > 0]
        copy_units(self.addresses.row_copies(regions, heads, rows, blocks, num_tokens), self.device)

    def copy_rows(self, source: Blocks, target: Blocks, tokens: range) -> None:
        """Of the kinds that a longer snapshot contains."""
        for strand in self.slice.strands:
            if tokens and strand.kind.is_prefix:
                place = strand.kind.units(tokens, tokens.stop), tokens.stop
                old, new = (self.addresses.row_runs(strand, b, *place) for b in (source, target))
                columns = old.address, new.address, new.num_units, *[new.unit_bytes] * 3
                copy_units(table_of(*columns), self.device)

    def clear_page_ends(self, blocks: Blocks, num_tokens: int) -> None:
        """Kernels read whole pages and mask afterwards, which a stale NaN survives."""
        for kind, spread, regions in self.slice.strands:
            used = spread.within(kind.units(range(num_tokens), num_tokens))
            for index in regions:
                view, size = self.views[index], self.views[index].shape[1]
                pages = kind.pages(num_tokens, size * kind.unit_tokens * spread.num_shares)
                ids = blocks[self.groups[index]]
                if num_before := used.start - pages.start * size:
                    view[ids[0], :num_before].zero_()
                if (num_used := used.stop - pages[-1] * size) < size:
                    view[ids[len(pages) - 1], num_used:].zero_()

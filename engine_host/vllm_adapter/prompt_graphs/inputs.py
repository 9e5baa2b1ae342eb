"""The tensors that a graph reads, and filling them from vLLM's own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cluster_api.state_writes import StateWrite
from engine_host.vllm_adapter.prompt_graphs.padding import PADDING, GraphShape, PaddedStep

_NO_SLOT = -1
_NULL_BLOCK = 0


class GraphInputs:
    """Their addresses are captured, so they are only ever written in place."""

    def __init__(self, shape: GraphShape, tables: Sequence[Tensor], sizes: Sequence[int]) -> None:
        """`tables` are vLLM's block tables, and `sizes` their tokens in a block, by cache group."""
        self.shape, self.block_sizes, device = shape, sizes, tables[0].device
        num_slots = shape.num_prompt_slots + shape.num_streams

        def zeros(*size: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=device)

        self.input_ids = zeros(shape.num_rows)
        self.positions = zeros(shape.num_rows, dtype=torch.int64)
        self.is_padding = zeros(shape.num_rows, dtype=torch.bool)
        self.slot_mappings = zeros(len(tables), shape.num_rows, dtype=torch.int64)
        self.seq_lens = zeros(num_slots)
        self.block_tables = [zeros(num_slots, table.shape[1]) for table in tables]
        self.state_blocks = [zeros(num_slots) for _ in tables]
        self.has_state = zeros(shape.num_prompt_slots, dtype=torch.bool)
        self.slot_starts = zeros(shape.num_prompt_slots + 1)
        self.prompt_starts = zeros(shape.num_prompt_slots + 1)
        self.stream_starts = zeros(shape.num_streams + 1)
        self.write_offsets = zeros(shape.num_prompt_slots)
        self.write_blocks = zeros(len(tables), shape.num_prompt_slots)
        self.tokens = self.rows = zeros(0)
        """The last step's, on the device. No graph reads them."""

    def fill(
        self,
        step: PaddedStep,
        writes: Mapping[int, StateWrite],
        batch: Any,
        tables: Sequence[Tensor],
        slots: Tensor,
    ) -> None:
        """From vLLM's input batch, block tables and slot mappings. `writes` are by request."""
        written = np.zeros((1 + len(tables), self.shape.num_prompt_slots), np.int64)
        for slot, request in enumerate(step.requests[: self.shape.num_prompt_slots].tolist()):
            if write := writes.get(request):
                written[:, slot] = write.offset, *write.targets
        parts = (
            *(step.tokens, step.rows, step.requests),
            *(step.slot_starts, step.prompt_starts, step.stream_starts),
            *written,
        )
        joined = torch.from_numpy(np.concatenate(parts)).pin_memory()
        tokens, rows, requests, *starts = joined.to(slots.device, non_blocking=True).split(
            [len(part) for part in parts]
        )
        self.tokens, self.rows = tokens, rows
        targets = (
            *(self.slot_starts, self.prompt_starts, self.stream_starts),
            *(self.write_offsets, *self.write_blocks),
        )
        for target, source in zip(targets, starts, strict=True):
            target.copy_(source)
        self.is_padding.copy_(tokens == PADDING)
        self.input_ids.copy_(batch.input_ids[tokens])
        self.positions.copy_(batch.positions[tokens])
        self.slot_mappings.copy_(slots[:, tokens].masked_fill(self.is_padding, _NO_SLOT))
        is_unused = requests == PADDING
        self.seq_lens.copy_(batch.seq_lens[requests].masked_fill(is_unused, 0))
        self.has_state.copy_(self.seq_lens[: len(self.has_state)] > self.slot_starts.diff())
        last = (self.seq_lens.long() - 1).clamp(min=0)[:, None]
        for group, table in enumerate(tables):
            own = self.block_tables[group]
            own.copy_(table[requests].masked_fill(is_unused[:, None], _NULL_BLOCK))
            self.state_blocks[group].copy_(own.gather(1, last // self.block_sizes[group])[:, 0])

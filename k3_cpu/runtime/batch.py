"""One step's sequences, as every layer on this platform sees them."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)

STATE_WRITES: ContextVar[dict[int, dict[int, int]]] = ContextVar("state_writes")
"""For this step: by a running state's block, the block that gets its copy after so many tokens."""


@dataclass(frozen=True, slots=True)
class Sequence:
    tokens: slice
    """Its rows in the step's flat batch."""
    num_past: int
    length: int
    blocks: list[int]


@dataclass(frozen=True, slots=True)
class Batch:
    sequences: list[Sequence]
    slot_mapping: Tensor
    """Each token's place in blocks of `block_tokens`."""
    is_dummy: bool


def block_tokens(spec: Any, vllm_config: Any) -> int:
    """The tokens of one block, over all the ranks that share its rows."""
    num_ranks = vllm_config.parallel_config.decode_context_parallel_size if spec.dcp_sharded else 1
    return int(spec.block_size * num_ranks)


def current_batch(layer_name: str) -> Batch | None:
    """None in a profiling run, which has no cache, and in an idle data-parallel rank's step."""
    metadata = get_forward_context().attn_metadata
    return None if metadata is None or metadata[layer_name].is_dummy else metadata[layer_name]


class BatchBuilder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._block_tokens = block_tokens(kv_cache_spec, vllm_config)

    def build(
        self,
        common_prefix_len: int = 0,
        common_attn_metadata: CommonAttentionMetadata = None,
        fast_build: bool = False,
    ) -> Batch:
        common, block_size = common_attn_metadata, self._block_tokens
        edges, table = common.query_start_loc.tolist(), common.block_table_tensor.numpy()
        sequences = [
            Sequence(
                tokens=slice(edges[row], edges[row + 1]),
                num_past=length - (edges[row + 1] - edges[row]),
                length=length,
                blocks=table[row, : -(-length // block_size)].tolist(),
            )
            for row, length in enumerate(common.seq_lens.tolist())
        ]
        # Block 0 is vLLM's placeholder, which no real token is written to.
        is_dummy = not any(sequence.blocks and sequence.blocks[-1] for sequence in sequences)
        return Batch(sequences, common.slot_mapping, is_dummy)


class BatchBackend(AttentionBackend):
    """For layers that do their own arithmetic and need only the batch."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("the layer is its own implementation")

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

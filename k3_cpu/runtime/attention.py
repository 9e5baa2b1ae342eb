"""Paged causal attention for vLLM's own dense models, such as Llama."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import AttentionImpl

from k3_cpu.runtime.batch import Batch, BatchBackend


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if alibi_slopes or logits_soft_cap or kv_cache_dtype != "auto":
            raise ValueError("on a CPU, attention has no ALiBi, soft cap or quantised cache")
        self._window = sliding_window
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype

    def forward(
        self,
        layer: torch.nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        **unused_scales: Any,
    ) -> Tensor:
        if attn_metadata is None:
            return output.zero_()
        pages = kv_cache.transpose(1, 2)  # [block, token, head, key | value]
        slots, block_size = attn_metadata.slot_mapping, pages.shape[1]
        pages[slots // block_size, slots % block_size] = torch.cat([key, value], dim=-1)
        for sequence in attn_metadata.sequences:
            window = self._window or sequence.length
            first = max(0, sequence.num_past + 1 - window)  # rows before it may be gone
            rows = pages[sequence.blocks].flatten(0, 1)[first : sequence.length]
            keys, values = rows.transpose(0, 1)[None].chunk(2, dim=-1)
            positions = torch.arange(first, sequence.length)
            distances = positions[sequence.num_past - first :, None] - positions
            output[sequence.tokens] = scaled_dot_product_attention(
                query[sequence.tokens].transpose(0, 1)[None],
                keys,
                values,
                attn_mask=(distances >= 0) & (distances < window),
                scale=self.scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
        return output


class PagedAttentionBackend(BatchBackend):
    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return PagedAttention

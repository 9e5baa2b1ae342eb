"""K3's KDA and MLA cores over a padded step, from vLLM's kernels. Nothing depends on the host."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.model_executor.layers.mamba.ops.gather_initial_states import gather_initial_states
from vllm.models.kimi_k3.nvidia.kda import KimiK3DeltaAttention, _flashkda_prefill
from vllm.models.kimi_k3.nvidia.kda_metadata import KimiK3KDAMetadata
from vllm.models.kimi_k3.nvidia.mla import MultiHeadLatentAttention
from vllm.models.kimi_k3.nvidia.ops.kda_conv import packed_causal_conv1d_fn
from vllm.v1.attention.backends.fa_utils import get_scheduler_metadata
from vllm.v1.attention.backends.mla.flashattn_mla import FlashAttnMLAImpl
from vllm.v1.worker.workspace import current_workspace_manager

from engine_host.vllm_adapter.prompt_graphs.inputs import GraphInputs

# FlashAttention gives 64 rows of queries times heads to one multiprocessor, and splits the history
# if there are too few of those. Each split needs a copy of the output.
_TILE_ROWS = 64
_NUM_TILES = 1024
_MAX_SPLITS = 32
# It plans for one round of tiles, and a few tiles too many then double the time. A prompt is
# planned as if for this many times the multiprocessors, so that the last round is short.
_PROMPT_ROUNDS = 4


def refusal(layer: Any) -> str:
    """Why this attention layer cannot be captured, or nothing."""
    if type(layer) is KimiK3DeltaAttention:
        backend = layer.kda_prefill_backend
        return "" if backend == "flashkda" else f"its KDA backend is {backend}"
    if type(layer) is MultiHeadLatentAttention:
        is_known = type(layer.impl) is FlashAttnMLAImpl
        return "" if is_known else f"its MLA backend is {type(layer.impl).__name__}"
    return f"it has a layer of type {type(layer).__name__}"


@contextmanager
def padded_cores(
    layers: Mapping[str, tuple[Any, int]], inputs: GraphInputs, max_tokens: int
) -> Iterator[None]:
    """While a graph is captured, each layer, given with its cache group, runs the cores here."""
    for layer, group in layers.values():
        if isinstance(layer, KimiK3DeltaAttention):
            layer._forward = partial(_kda, layer, inputs, group)
        else:
            layer._attention = partial(_mla, layer, inputs, group, max_tokens)
    try:
        yield
    finally:
        for layer, _ in layers.values():
            delattr(layer, "_forward" if isinstance(layer, KimiK3DeltaAttention) else "_attention")


def _kda(
    layer: Any,
    inputs: GraphInputs,
    group: int,
    mixed_qkv: Tensor,
    g1: Tensor,
    g2: Tensor,
    beta: Tensor,
    core_attn_out: Tensor,
) -> None:
    shape, (conv_state, recurrent_state) = inputs.shape, layer.kv_cache[:2]
    cut, num_slots = shape.num_prompt_rows, shape.num_prompt_slots
    blocks, out = inputs.state_blocks[group][:num_slots], core_attn_out[:, :cut]
    weight, width = layer.conv1d.weight[:, 0], layer.local_projection_size
    qkv = packed_causal_conv1d_fn(
        mixed_qkv[:cut],
        weight,
        None,
        conv_state,
        inputs.slot_starts,
        blocks,
        inputs.has_state,
        width,
    )
    # A prompt's last tile reaches into the padding, whose NaN would survive being masked.
    is_padding = inputs.is_padding[None, :cut, None]
    q, k, v = qkv.masked_fill_(is_padding, 0).view(3, 1, cut, -1, layer.head_dim)
    _, final_state, written_state, workspace = current_workspace_manager().get_simultaneous(
        *layer._flashkda_buffer_specs
    )
    _flashkda_prefill(
        *(q, k, v),
        g1[:, :cut].masked_fill_(is_padding[..., None], 0),
        beta[:, :cut].masked_fill(is_padding, 0),
        *(layer.A_log, layer.dt_bias, layer.gate_lower_bound),
        initial_state=gather_initial_states(recurrent_state, blocks, inputs.has_state),
        cu_seqlens=inputs.slot_starts,
        out=out,
        final_state=final_state[:num_slots],
        workspace=workspace,
        checkpoint_state=written_state[:num_slots],
        checkpoint_offsets=inputs.write_offsets,
    )
    layer._checkpoint_exporter.export(
        MambaPrefillCheckpointMetadata(inputs.write_offsets, inputs.write_blocks[group]),
        raw_qkv=mixed_qkv[:cut],
        conv_state=conv_state,
        recurrent_checkpoint=written_state[:num_slots],
        recurrent_state=recurrent_state,
        cu_seqlens=inputs.slot_starts,
    )
    recurrent_state[blocks] = final_state[:num_slots]
    out.copy_(layer.o_norm(out.clone(), g2[:cut]))

    get_forward_context().attn_metadata[layer.prefix] = KimiK3KDAMetadata(
        num_prefills=0,
        num_prefill_tokens=0,
        num_decodes=shape.num_streams,
        num_decode_tokens=shape.num_streams,
        num_spec_decodes=0,
        num_spec_decode_tokens=0,
        num_actual_tokens=shape.num_streams,
        non_spec_state_indices_tensor=inputs.state_blocks[group][num_slots:],
    )
    streams = mixed_qkv[cut:], g1[:, cut:], g2[cut:], beta[:, cut:], core_attn_out[:, cut:]
    KimiK3DeltaAttention._forward(layer, *streams)


def _mla(layer: Any, inputs: GraphInputs, group: int, max_tokens: int, *tensors: Tensor) -> None:
    """Prompts take the absorbed path too: it reads the cache in place, at any length."""
    shape, context = inputs.shape, get_forward_context()
    cut, num_slots = shape.num_prompt_rows, shape.num_prompt_slots
    parts = slice(0, cut), slice(cut, shape.num_rows)
    if (name := f"plans of group {group}") not in context.attn_metadata:  # once in a pass
        num_splits = _NUM_TILES * _TILE_ROWS // (cut * layer.num_local_heads)
        plan = partial(_plan, layer, inputs, group, max_tokens)
        context.attn_metadata[name] = (
            plan(slice(0, num_slots), inputs.prompt_starts, cut, num_splits, _PROMPT_ROUNDS),
            plan(slice(num_slots, None), inputs.stream_starts, 1, _MAX_SPLITS, 1),
        )
    for rows, decode in zip(parts, context.attn_metadata[name], strict=True):
        count = rows.stop - rows.start
        context.attn_metadata[layer.layer_name] = SimpleNamespace(
            num_actual_tokens=count, num_decode_tokens=count, decode=decode
        )
        context.slot_mapping[layer.layer_name] = inputs.slot_mappings[group, rows]
        MultiHeadLatentAttention._attention(layer, *(tensor[rows] for tensor in tensors))


def _plan(
    layer: Any,
    inputs: GraphInputs,
    group: int,
    max_tokens: int,
    slots: slice,
    starts: Tensor,
    max_query_len: int,
    num_splits: int,
    num_rounds: int,
) -> SimpleNamespace:
    """vLLM's decode metadata for these slots, with FlashAttention's split of their histories."""
    seq_lens, num_splits = inputs.seq_lens[slots], min(max(1, num_splits), _MAX_SPLITS)
    num_processors = torch.cuda.get_device_properties(seq_lens.device).multi_processor_count
    schedule = get_scheduler_metadata(
        batch_size=len(seq_lens),
        max_seqlen_q=max_query_len,
        max_seqlen_k=max_tokens,
        num_heads_q=layer.num_local_heads,
        num_heads_kv=1,
        headdim=layer.impl.qk_rope_head_dim,
        headdim_v=layer.impl.kv_lora_rank,
        cache_seqlens=seq_lens,
        qkv_dtype=layer.kv_cache.dtype,
        page_size=inputs.block_sizes[group],
        cu_seqlens_q=starts,
        causal=True,
        num_splits=num_splits,
        sm_margin=(1 - num_rounds) * num_processors,
    )
    return SimpleNamespace(
        block_table=inputs.block_tables[group][slots],
        seq_lens=seq_lens,
        query_start_loc=starts,
        max_query_len=max_query_len,
        max_seq_len=max_tokens,
        scheduler_metadata=schedule,
        max_num_splits=num_splits,
        dcp_tot_seq_lens=None,
    )

"""Reading a layout out of vLLM's cache tensors."""

import re
from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig, MLAAttentionSpec

from cluster_api.errors import UserError
from kv_transfer.layout import Layout, Region
from kv_transfer.worker.memory import CacheMemory


def refuse_inexact_parallelism(vllm_config: VllmConfig) -> None:
    """These split a snapshot by layer or by token, which a pull cannot put together."""
    for name in (
        "pipeline_parallel_size",
        "decode_context_parallel_size",
        "prefill_context_parallel_size",
    ):
        if getattr(vllm_config.parallel_config, name) > 1:
            raise UserError(f"{name} must be 1: snapshots cannot be moved exactly with it")


def cache_memory(
    vllm_config: VllmConfig, cache_config: KVCacheConfig, tensors: dict[str, Tensor]
) -> CacheMemory:
    num_ranks = vllm_config.parallel_config.tensor_parallel_size
    found = []
    for group_id, group in enumerate(cache_config.kv_cache_groups):
        for name in group.layer_names:
            spec, tensor = group.kv_cache_specs[name], tensors[name]
            if group.manager_cls is MambaManager:
                parts = list(_state_regions(name, spec, tensor, num_ranks))
            elif group.manager_cls is FullAttentionManager:
                parts = [_row_region(name, spec, tensor, cache_config.num_blocks, vllm_config)]
            else:
                raise _unknown(name, group.manager_cls.__name__)
            found += [(_in_order(name), region, view, group_id) for region, view in parts]
    _, regions, views, groups = zip(*sorted(found, key=lambda entry: entry[0]), strict=True)
    for region in regions:
        if region.head_bytes % 8:
            raise _unknown(region.name, f"heads of {region.head_bytes} bytes")
    rank = get_tensor_model_parallel_rank()
    return CacheMemory(Layout(regions), rank, num_ranks, list(views), list(groups))


def _row_region(
    name: str, spec: Any, tensor: Tensor, num_blocks: int, vllm_config: VllmConfig
) -> tuple[Region, Tensor]:
    """`tensor` is [kernel block, head, token, content]; several may make one of our blocks."""
    by_token = tensor.view(torch.uint8).transpose(1, 2)
    try:
        view = by_token.view(num_blocks, spec.block_size, -1)
    except RuntimeError:
        raise _unknown(name, "pages that are not in token order") from None
    if spec.tokens_per_state != 1 or spec.num_heads != spec.num_kv_heads:
        raise _unknown(name, "packed pages")
    if isinstance(spec, MLAAttentionSpec):
        num_heads = 1
    elif spec.num_kv_heads > 1:
        num_heads = spec.num_kv_heads * vllm_config.parallel_config.tensor_parallel_size
    else:
        num_heads = spec.max_tp_shards or vllm_config.model_config.get_total_num_kv_heads()
    dtype = vllm_config.cache_config.cache_dtype
    dtype = _dtype_name(spec.dtype) if dtype == "auto" else dtype
    return Region(name, False, dtype, num_heads, by_token.shape[-1]), view


def _state_regions(
    name: str, spec: Any, tensor: Tensor, num_ranks: int
) -> Iterator[tuple[Region, Tensor]]:
    """A page holds the convolution's q, k and v inputs and the recurrent state, each by head."""
    if len(spec.shapes) != 2 or len(spec.shapes[1]) != 3 or spec.state_alignment != 1:
        raise _unknown(name, "a recurrent state other than KDA's")
    (convolution, recurrent), heads = spec.shapes, spec.shapes[1][0]
    if not is_conv_state_dim_first():
        raise UserError("VLLM_SSM_CONV_STATE_LAYOUT must be DS, so that heads can be sliced")
    if convolution[0] != 3 * heads * recurrent[1]:
        raise _unknown(name, "a convolution state other than KDA's")
    pages, offset = tensor.view(torch.uint8).flatten(1), 0
    parts = [(f"conv_{part}", prod(convolution) // 3, spec.dtypes[0]) for part in "qkv"]
    for part, count, dtype in (*parts, ("recurrent", prod(recurrent), spec.dtypes[1])):
        num_bytes = count * dtype.itemsize
        region = Region(
            f"{name}.{part}", True, _dtype_name(dtype), heads * num_ranks, num_bytes // heads
        )
        yield region, pages[:, offset : offset + num_bytes].unflatten(1, (heads, -1))
        offset += num_bytes


def _in_order(layer_name: str) -> str:
    return re.sub(r"\d+", lambda number: number.group().zfill(6), layer_name)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _unknown(layer_name: str, what: str) -> UserError:
    return UserError(f"unknown cache kind in {layer_name}: Baton cannot move {what}")

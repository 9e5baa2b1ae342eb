"""Reading a layout out of vLLM's cache tensors."""

import re
from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.ssm_conv_transfer_utils import (
    derive_mamba_conv_split,
)
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_interface import KVCacheConfig, MLAAttentionSpec

from cluster_api.errors import UserError
from kv_transfer.kinds import PACKED, STATE, CacheKind
from kv_transfer.layout import Layout, Region
from kv_transfer.slices import Split
from kv_transfer.vllm_adapter.kinds import kind_of, unknown_kind
from kv_transfer.worker.links import AllGather
from kv_transfer.worker.memory import CacheMemory


def refuse_inexact_parallelism(vllm_config: VllmConfig) -> None:
    name = "prefill_context_parallel_size"
    if getattr(vllm_config.parallel_config, name) > 1:
        raise UserError(f"{name} must be 1: snapshots cannot be moved exactly with it")


def cache_memory(
    vllm_config: VllmConfig,
    cache_config: KVCacheConfig,
    tensors: dict[str, Tensor],
    rank: int,
    all_gather: AllGather,
) -> CacheMemory:
    """Every rank must call it: each knows only its own stage's layers."""
    parallel, views = vllm_config.parallel_config, {}
    own: list[tuple[str, Region, int]] | UserError = []
    try:
        found = list(_own_regions(vllm_config, cache_config, tensors))
        views = {region.name: view for _, region, _, view in found}
        own = [entry[:3] for entry in found]
    except UserError as error:
        own = error  # or the other stages would wait for this one
    of_stages, listed = all_gather(own)[:: parallel.tensor_parallel_size], []
    for stage, entries in enumerate(of_stages):
        if isinstance(entries, UserError):
            raise entries
        listed += [(*entry, stage) for entry in entries]
    _, regions, groups, stages = zip(*sorted(listed, key=lambda entry: entry[0]), strict=True)
    if len({region.name for region in regions}) < len(regions):
        raise UserError("two stages of the pipeline have a cached layer of the same name")
    size = parallel.decode_context_parallel_size
    shares = tuple(size if cache_config.kv_cache_groups[g].dcp_sharded else 1 for g in groups)
    split = Split(
        num_stages=len(of_stages),
        stages=stages if len(of_stages) > 1 else (),
        num_shares=shares if size > 1 else (),
        interleave=parallel.cp_kv_cache_interleave_size if size > 1 else 1,
    )
    for region, num_shares in zip(regions, shares, strict=True):
        if num_shares > 1 and split.interleave % region.kind.unit_tokens:
            raise UserError(
                f"{region.name} has pages of {region.kind.unit_tokens} tokens that move whole: "
                "set --cp-kv-cache-interleave-size to a multiple of that"
            )
    device = next(iter(tensors.values())).device
    nothing = torch.empty((cache_config.num_blocks, 0, 0), dtype=torch.uint8, device=device)
    in_order = [views.get(region.name, nothing) for region in regions]
    num_ranks = len(of_stages) * parallel.tensor_parallel_size
    return CacheMemory(Layout(regions), rank, num_ranks, in_order, list(groups), split)


def group_kinds(memory: CacheMemory) -> list[CacheKind]:
    """For each cache group. One with both rows and packed pages counts as packed."""
    kinds: dict[int, CacheKind] = {}
    for region, group in zip(memory.layout.regions, memory.groups, strict=True):
        if kinds.get(group) != PACKED:
            kinds[group] = region.kind
    return [kinds[group] for group in range(len(kinds))]


def _own_regions(
    vllm_config: VllmConfig, cache_config: KVCacheConfig, tensors: dict[str, Tensor]
) -> Iterator[tuple[str, Region, int, Tensor]]:
    """Each with its layer's place in the order, its cache group, and its view."""
    for group_id, group in enumerate(cache_config.kv_cache_groups):
        for name, spec in group.kv_cache_specs.items():
            kind, tensor = kind_of(name, group.manager_config, spec), tensors[name]
            if kind == STATE:
                parts = list(_state_regions(name, spec, tensor, vllm_config))
            else:
                num_blocks = cache_config.num_blocks
                parts = [_paged_region(name, kind, spec, tensor, num_blocks, vllm_config)]
            for region, view in parts:
                if region.head_bytes % 8:
                    raise unknown_kind(region.name, f"heads of {region.head_bytes} bytes")
                yield _in_order(name), region, group_id, view


def _paged_region(
    name: str, kind: CacheKind, spec: Any, tensor: Tensor, num_blocks: int, vllm_config: VllmConfig
) -> tuple[Region, Tensor]:
    """`tensor` is [kernel block, head, token, content]; several may make one of our blocks."""
    by_token = tensor.view(torch.uint8).transpose(1, 2)
    try:
        view = by_token.view(num_blocks, spec.block_size // kind.unit_tokens, -1)
    except RuntimeError:
        raise unknown_kind(name, "pages that are not in token order") from None
    if not view[0].is_contiguous():
        raise unknown_kind(name, "pages that are not in token order")
    if isinstance(spec, MLAAttentionSpec):
        num_heads = 1
    elif spec.num_kv_heads > 1:
        num_heads = spec.num_kv_heads * vllm_config.parallel_config.tensor_parallel_size
    else:
        is_draft = vllm_config.compilation_config.static_forward_context[name].is_draft_layer
        speculation, model = vllm_config.speculative_config, vllm_config.model_config
        model = speculation.draft_model_config if is_draft else model
        num_heads = spec.max_tp_shards or model.get_total_num_kv_heads()
    dtype = vllm_config.cache_config.cache_dtype
    dtype = _dtype_name(spec.dtype) if dtype == "auto" else dtype
    return Region(name, kind, dtype, num_heads, by_token.shape[-1] * kind.unit_tokens), view


def _state_regions(
    name: str, spec: Any, tensor: Tensor, vllm_config: VllmConfig
) -> Iterator[tuple[Region, Tensor]]:
    """A page holds the convolution's three inputs and the recurrent state, each by head."""
    if not is_conv_state_dim_first():
        raise UserError("VLLM_SSM_CONV_STATE_LAYOUT must be DS, so that heads can be sliced")
    num_ranks = vllm_config.parallel_config.tensor_parallel_size
    heads, _, key_size = recurrent = spec.shapes[1]
    sizes = derive_mamba_conv_split(spec, num_ranks)
    widths, every_head = sizes.local_proj_dims, heads * num_ranks
    if spec.mamba_type == MambaAttentionBackendEnum.MAMBA2:
        # B and C go by group. Of a single one every rank has a copy, which only the norm's count
        # tells from one each.
        num_groups = vllm_config.compilation_config.static_forward_context[name].norm.n_groups
        parts = {"x": every_head, "b": num_groups, "c": num_groups}
    elif len(set(widths)) == 1:  # as in KDA
        parts = dict.fromkeys("qkv", every_head)
    else:
        num_keys = widths[1] // key_size * num_ranks
        parts = {"q": num_keys, "k": num_keys, "v": every_head}
    pages, offset = tensor.view(torch.uint8).flatten(1), 0
    for part, num_heads, num_bytes, dtype in zip(
        [*(f"conv_{part}" for part in parts), "recurrent"],
        [*parts.values(), every_head],
        [*sizes.proj_bytes, prod(recurrent) * spec.dtypes[1].itemsize],
        [*[spec.dtypes[0]] * 3, spec.dtypes[1]],
        strict=True,
    ):
        own = max(1, num_heads // num_ranks)
        region = Region(f"{name}.{part}", STATE, _dtype_name(dtype), num_heads, num_bytes // own)
        yield region, pages[:, offset : offset + num_bytes].unflatten(1, (own, -1))
        offset += num_bytes


def _in_order(layer_name: str) -> str:
    return re.sub(r"\d+", lambda number: number.group().zfill(6), layer_name)


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

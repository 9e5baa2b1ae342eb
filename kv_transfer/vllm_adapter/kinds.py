"""Which kind of cache vLLM describes for a layer. It needs no tensor, and so no weights."""

from typing import Any

import torch
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.core.single_type_kv_cache_manager import (
    DFlashSlidingWindowManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import ManagerConfig, SparseCacheRole

from cluster_api.errors import UserError
from kv_transfer.kinds import PACKED, ROWS, STATE, CacheKind, SlidingWindow

_KNOWN_STATES = MambaAttentionBackendEnum.GDN_ATTN, MambaAttentionBackendEnum.MAMBA2


def kind_of(layer_name: str, config: ManagerConfig, spec: Any) -> CacheKind:
    """Raises UserError for a cache that Baton cannot move."""
    manager = config.manager_cls
    if manager is MambaManager:
        return _state_kind(layer_name, spec)
    if manager not in (FullAttentionManager, SlidingWindowManager, DFlashSlidingWindowManager):
        raise unknown_kind(layer_name, f"the blocks of a {manager.__name__}")
    if spec.tokens_per_state != 1 or spec.num_heads != spec.num_kv_heads:
        raise unknown_kind(layer_name, "pages without one row for each token and head")
    if spec.cache_role == SparseCacheRole.INDEXER and spec.dtype == torch.uint8:
        # Only K3.1's addresses its own pages, and so fixes their size on every device.
        is_paged = not (spec.uses_slot_mapping or spec.block_size % PACKED.unit_tokens)
        is_dense = spec.page_size_bytes == spec.unpadded_page_size_bytes
        if not (manager is FullAttentionManager and is_paged and is_dense):
            raise unknown_kind(layer_name, "packed pages other than K3.1's")
        return PACKED
    if manager is FullAttentionManager:
        return ROWS
    reach = manager.sliding_window_reach(config)
    is_kept = reach <= getattr(config.params, "tail_tokens", reach)
    if not (reach and is_kept and manager.prefix_cacheable(config)):
        raise unknown_kind(layer_name, "a sliding window that the engine does not keep")
    return SlidingWindow(reach)


def unknown_kind(layer_name: str, what: str) -> UserError:
    return UserError(f"unknown cache kind in {layer_name}: Baton cannot move {what}")


def _state_kind(layer_name: str, spec: Any) -> CacheKind:
    if spec.mamba_type not in _KNOWN_STATES:
        raise unknown_kind(layer_name, f"a recurrent state of type {spec.mamba_type.name}")
    is_plain = [len(shape) for shape in spec.shapes] == [2, 3] and spec.state_alignment == 1
    if not is_plain or spec.tp_replicated:
        raise unknown_kind(layer_name, "a state other than a convolution and a matrix by head")
    return STATE

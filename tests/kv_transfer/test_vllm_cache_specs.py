"""Regions against the tensors that vLLM's own specifications give a GPU's kernels."""

from types import SimpleNamespace as Fields

import pytest

from cluster_api.errors import UserError
from kv_transfer.kinds import PACKED, ROWS, SlidingWindow

pytestmark = pytest.mark.engine

NUM_BLOCKS, BLOCK_TOKENS = 3, 192


def allocate(groups, layout, kernel_tokens=None, tp=1, rank=0, modules=None, **parallel):
    """One rank's memory, and vLLM's tensors behind it, full of random bytes."""
    import torch
    from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups
    from vllm.v1.kv_cache_interface import KVCacheGroup
    from vllm.v1.kv_cache_layout import KVCacheLayout
    from vllm.v1.worker.utils import allocate_kv_cache

    from kv_transfer.vllm_adapter.regions import cache_memory

    config = Fields(
        attention_config=Fields(hisparse_config=None),
        cache_config=Fields(
            cache_dtype="auto",
            get_resolved_kv_cache_layout=lambda: KVCacheLayout[layout],
            prefix_cache_retention_interval=None,
        ),
        compilation_config=Fields(static_forward_context=modules),
        parallel_config=Fields(
            tensor_parallel_size=tp,
            decode_context_parallel_size=parallel.get("dcp", 1),
            cp_kv_cache_interleave_size=parallel.get("interleave", 1),
        ),
    )
    groups = [KVCacheGroup.from_layers(layers) for layers in groups]
    plan = get_kv_cache_config_from_groups(config, groups, NUM_BLOCKS)
    tensors = allocate_kv_cache(
        plan,
        torch.device("cpu"),
        KVCacheLayout[layout],
        kernel_tokens,
        lambda size: torch.randint(1, 100, (size,), dtype=torch.int8),
    )
    return cache_memory(config, plan, tensors, rank, lambda own: [own] * tp), tensors


def k31_layers(entry_bytes, block_tokens=BLOCK_TOKENS, indexer_class=None):
    import torch
    from vllm.models.kimi_k3.common.dsa_cache import KimiK3IndexerCache
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.kv_cache_interface import MLAAttentionSpec

    indexer = object.__new__(indexer_class or KimiK3IndexerCache)
    vars(indexer).update(
        head_dim=entry_bytes, dtype=torch.uint8, cache_config=Fields(block_size=block_tokens)
    )
    latent = MLAAttentionSpec(block_tokens, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
    return {
        "0.attn": FullAttentionManager.layer_config(latent),
        "0.indexer": indexer.get_kv_cache_config(None),
    }


def pull(source, source_blocks, target, target_blocks, num_tokens):
    import ctypes

    import torch

    from cluster_api.proto.snapshot_pb2 import BlockGroup, Offer
    from kv_transfer.worker.reads import plan_reads

    offer = Offer(
        num_tokens=num_tokens,
        end_row=num_tokens,
        groups=[BlockGroup(block_size=BLOCK_TOKENS, block_ids=source_blocks)],
        shards=[source.seal("", [source_blocks], range(num_tokens), b"key").finish()],
    )
    for read in plan_reads(target.slice, offer, 0, 1 << 20):
        data = bytearray(b"".join(ctypes.string_at(*piece) for piece in read.pieces))
        staged = torch.frombuffer(data, dtype=torch.uint8)
        target.scatter(read.content, staged, [target_blocks], num_tokens)


@pytest.mark.parametrize("is_fp4", [False, True])
def test_k31s_indexer_moves_in_the_pages_of_its_kernels(is_fp4):
    """The last page has 8 tokens, and their scales lie behind 64 tokens' values."""
    from vllm.models.kimi_k3.common.dsa_cache import KimiK3IndexerBackend, indexer_cache_entry_bytes

    entry_bytes = indexer_cache_entry_bytes(128, is_fp4)
    (layout,) = KimiK3IndexerBackend.supported_kv_cache_layouts()
    (page_tokens,) = KimiK3IndexerBackend.get_supported_kernel_block_sizes()
    source, ours = allocate([k31_layers(entry_bytes)], layout.name)
    target, theirs = allocate([k31_layers(entry_bytes, 128)], layout.name)
    assert source.layout == target.layout
    shapes = [(region.kind, region.head_bytes) for region in source.layout.regions]
    assert shapes == [(ROWS, 1152), (PACKED, page_tokens * entry_bytes)]

    pull(source, [2, 1], target, [1, 2], 200)
    for name, num_rows in ("0.attn", 200), ("0.indexer", 256):
        sent, received = ours[name][[2, 1]], theirs[name][[1, 2]]
        assert received.flatten(0, 2)[:num_rows].equal(sent.flatten(0, 2)[:num_rows])


def test_an_interleave_that_would_cut_packed_pages_is_refused():
    layers = [k31_layers(132)]
    with pytest.raises(UserError, match="--cp-kv-cache-interleave-size"):
        allocate(layers, "BLHNC", tp=2, dcp=2, interleave=32)
    memory, _ = allocate(layers, "BLHNC", tp=2, rank=1, dcp=2, interleave=64)
    assert [tuple(strand.spread) for strand in memory.slice.strands] == [(2, 64, 1), (2, 1, 1)]


def test_another_models_indexer_is_refused():
    from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache

    with pytest.raises(UserError, match=r"unknown cache kind in 0\.indexer"):
        allocate([k31_layers(132, indexer_class=DeepseekV32IndexerCache)], "BLHNC")


def window_layers(**fields):
    import torch
    from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
    from vllm.v1.kv_cache_interface import AttentionSpec

    spec = AttentionSpec(BLOCK_TOKENS, num_kv_heads=2, head_size=8, dtype=torch.bfloat16, **fields)
    return [{name: SlidingWindowManager.layer_config(spec, sliding_window=48) for name in "ab"}]


@pytest.mark.parametrize(
    ("layout", "kernel_tokens", "page_bytes"),
    [("LBNHC", None, None), ("LBNHC", [64], None), ("LBNHC", None, 16384), ("BLNHC", None, None)],
)
def test_a_windows_row_is_a_tokens_keys_and_values_by_head(layout, kernel_tokens, page_bytes):
    import torch

    memory, tensors = allocate(window_layers(page_size_padded=page_bytes), layout, kernel_tokens)
    region = memory.layout.regions[1]
    assert (region.kind, region.num_heads, region.head_bytes) == (SlidingWindow(47), 2, 32)
    block, token = divmod(2 * BLOCK_TOKENS + 70, tensors["b"].shape[2])
    assert memory.views[1][2, 70].equal(tensors["b"][block, :, token].view(torch.uint8).flatten())


def test_pages_in_the_order_of_heads_are_refused():
    with pytest.raises(UserError, match="not in token order"):
        allocate(window_layers(), "LBHNC")


def state_memory(monkeypatch, mamba_type, shapes, tp, num_groups=None):
    """With the convolution and the matrix as the layer's kernels see them."""
    import torch
    from vllm.model_executor.layers.mamba import mamba_utils
    from vllm.model_executor.layers.mamba.abstract import MambaBase
    from vllm.model_executor.layers.mamba.mamba_mixer2 import Mixer2RMSNormGated
    from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
    from vllm.v1.core.single_type_kv_cache_manager import MambaManager
    from vllm.v1.kv_cache_interface import MambaSpec

    assert "n_groups" in Mixer2RMSNormGated.__init__.__code__.co_names
    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: "DS")
    shapes, dtypes = shapes(mamba_utils.MambaStateShapeCalculator), (torch.bfloat16, torch.float32)
    spec = MambaSpec(BLOCK_TOKENS, shapes, dtypes, mamba_type=MambaAttentionBackendEnum[mamba_type])
    layer = Fields(get_state_shape=lambda: shapes, get_state_dtype=lambda: dtypes)
    layer.state_alignment, layer.norm = 1, Fields(n_groups=num_groups)
    groups = [{"0": MambaManager.layer_config(spec, enable_prefix_caching=True)}]
    memory, tensors = allocate(groups, "LBNHC", tp=tp, modules={"0": layer})
    MambaBase.bind_kv_cache(layer, tensors["0"])
    convolution, matrix = (state[1].flatten().view(torch.uint8) for state in layer.kv_cache)
    assert torch.cat([view[1].flatten() for view in memory.views[:3]]).equal(convolution)
    assert memory.views[3][1].flatten().equal(matrix)
    return [(region.num_heads, region.head_bytes) for region in memory.layout.regions]


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_gated_deltanets_queries_and_keys_go_by_key_head(monkeypatch, tp):
    def shapes(calculator):
        return calculator.gated_delta_net_state_shape(tp, 4, 8, 16, 32, 4)

    expected = [(4, 16 * 6), (4, 16 * 6), (8, 32 * 6), (8, 32 * 16 * 4)]
    assert state_memory(monkeypatch, "GDN_ATTN", shapes, tp) == expected


@pytest.mark.parametrize("num_groups", [1, 4])
@pytest.mark.parametrize("tp", [1, 2, 4])
def test_mamba2s_b_and_c_go_by_group_even_if_every_rank_has_a_copy(monkeypatch, tp, num_groups):
    """With one group on two ranks, x is as wide as B, as in KDA."""

    def shapes(calculator):
        return calculator.mamba2_state_shape(tp, 64, num_groups, 8, 8, 32, 4)

    expected = [(8, 8 * 6), (num_groups, 32 * 6), (num_groups, 32 * 6), (8, 8 * 32 * 4)]
    assert state_memory(monkeypatch, "MAMBA2", shapes, tp, num_groups) == expected

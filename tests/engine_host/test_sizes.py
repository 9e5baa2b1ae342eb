"""What a request takes of a rank, against the blocks that vLLM's own managers give it."""

from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.engine

BLOCK_TOKENS, BLOCK_BYTES = 768, 768 * 27_648


@pytest.mark.parametrize(("num_drafts", "dcp"), [(0, 1), (7, 1), (7, 8)])
def test_the_costs_are_those_of_the_blocks_that_a_request_gets(num_drafts, dcp):
    import torch
    from vllm.v1.core import single_type_kv_cache_manager as managers
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.kv_cache_interface import KVCacheGroup, MambaSpec, MLAAttentionSpec

    from engine_host.vllm_adapter.sizes import rank_costs

    rows = MLAAttentionSpec(BLOCK_TOKENS, num_kv_heads=1, head_size=576, dtype=torch.bfloat16)
    state = managers.MambaManager.layer_config(
        MambaSpec(BLOCK_TOKENS, ((8, 3), (1, 8, 8)), (torch.bfloat16, torch.float32)),
        enable_prefix_caching=True,
        num_speculative_blocks=num_drafts,
    )
    pool = BlockPool(num_gpu_blocks=200, enable_caching=True, hash_block_size=BLOCK_TOKENS)
    groups = [
        layer.manager_cls(
            KVCacheGroup.from_layers({"layer": layer}),
            block_pool=pool,
            enable_caching=True,
            kv_cache_group_id=index,
            scheduler_block_size=BLOCK_TOKENS * dcp,
            dcp_world_size=dcp,
        )
        for index, layer in enumerate([managers.FullAttentionManager.layer_config(rows), state])
    ]
    cache = SimpleNamespace(coordinator=SimpleNamespace(single_type_managers=groups))
    costs, num_tokens = rank_costs(cache, BLOCK_BYTES), 16 * BLOCK_TOKENS
    num_free = pool.get_num_free_blocks()
    for group in groups:
        group.allocate_new_blocks("request", num_tokens, num_tokens)

    assert costs == (27_648 // dcp, (1 + num_drafts) * BLOCK_BYTES)
    num_taken = num_free - pool.get_num_free_blocks()
    assert num_tokens * costs.token + costs.request == num_taken * BLOCK_BYTES

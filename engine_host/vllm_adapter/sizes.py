"""What a request takes of one rank's cache, by which the router admits it."""

from typing import Any, NamedTuple

from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SlidingWindowManager


class RankCosts(NamedTuple):
    """In bytes, with the padding of pages."""

    token: int
    request: int


def rank_costs(cache_manager: Any, block_bytes: int) -> RankCosts:
    """A group's `block_size` counts the tokens of all the ranks that share its rows."""
    per_token = num_blocks = 0
    for group in cache_manager.coordinator.single_type_managers:
        if isinstance(group, MambaManager):
            num_blocks += 1 + group.num_speculative_blocks
        elif isinstance(group, SlidingWindowManager):
            reach = group.sliding_window_reach(group.manager_config)
            num_blocks += 1 + -(-reach // group.block_size)
        else:
            per_token += -(-block_bytes // group.block_size)
    return RankCosts(per_token, num_blocks * block_bytes)

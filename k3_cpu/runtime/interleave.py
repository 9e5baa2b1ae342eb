"""Which tokens' rows a rank holds under decode context parallelism."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_dcp_group


@dataclass(frozen=True, slots=True)
class Interleave:
    """Ranks take `run` tokens each in turn, and pack their rows, as vLLM's GPU kernels do."""

    num_ranks: int = 1
    rank: int = 0
    run: int = 1

    @classmethod
    def of(cls, vllm_config: Any) -> "Interleave":
        parallel = vllm_config.parallel_config
        if parallel.decode_context_parallel_size == 1:
            return cls()
        group = get_dcp_group()
        return cls(group.world_size, group.rank_in_group, parallel.cp_kv_cache_interleave_size)

    def num_rows(self, num_tokens: int, rank: int | None = None) -> int:
        """Of the first tokens, on that rank or this one. No rank has more than rank 0."""
        rounds, rest = divmod(num_tokens, self.run * self.num_ranks)
        before = self.run * (self.rank if rank is None else rank)
        return rounds * self.run + min(self.run, max(0, rest - before))

    def positions(self, start: int, stop: int) -> Tensor:
        """Of this rank's tokens in a range, in the order of their rows."""
        positions = torch.arange(start, stop)
        return positions[self.holds(positions)]

    def holds(self, positions: Tensor) -> Tensor:
        return positions // self.run % self.num_ranks == self.rank

    def rows(self, positions: Tensor) -> Tensor:
        return positions // (self.run * self.num_ranks) * self.run + positions % self.run


def merge_partial_attention(mixed: Tensor, log_sums: Tensor) -> Tensor:
    """From every head's attention to this rank's rows, this rank's heads' attention to all rows.

    `mixed` is [head, token, channel], and `log_sums` has each softmax's log denominator.
    """
    group = get_dcp_group()
    everyone = group.all_gather(torch.cat([mixed.float(), log_sums.float()], dim=-1)[None], dim=0)
    own = everyone.chunk(group.world_size, dim=1)[group.rank_in_group]
    parts, log_sums = own[..., :-1], own[..., -1:]
    # A rank that holds no row which a query may see has a softmax of NaN.
    weighted = torch.where(log_sums == -torch.inf, 0, parts * log_sums.softmax(dim=0))
    return weighted.sum(dim=0).to(mixed.dtype)

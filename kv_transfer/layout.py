"""What a snapshot consists of, in terms that do not depend on blocks or parallelism."""

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from functools import cached_property
from hashlib import sha256


@dataclass(frozen=True)
class Region:
    """One cached tensor of one layer, over all ranks."""

    name: str
    is_state: bool
    """A state has one entry for each head; rows have one for each token and head."""
    dtype: str
    num_heads: int
    head_bytes: int

    def heads_of(self, rank: int, num_ranks: int) -> range:
        """With more ranks than heads, as with MLA's single latent, neighbours hold replicas."""
        first = rank * self.num_heads // num_ranks
        return range(first, first + max(1, self.num_heads // num_ranks))

    def unit_bytes(self, num_ranks: int) -> int:
        """On one rank: the size of a state's head, or of a token's row."""
        return self.head_bytes * (1 if self.is_state else len(self.heads_of(0, num_ranks)))


@dataclass(frozen=True)
class Layout:
    regions: tuple[Region, ...]
    """By layer, in the same order on every worker."""

    @cached_property
    def rows(self) -> list[int]:
        return [index for index, region in enumerate(self.regions) if not region.is_state]

    @cached_property
    def states(self) -> list[int]:
        return [index for index, region in enumerate(self.regions) if region.is_state]

    def row_bytes(self, num_ranks: int = 1) -> int:
        """Of one token on one rank."""
        return sum(self.regions[index].unit_bytes(num_ranks) for index in self.rows)

    def state_bytes(self) -> int:
        return sum(self.regions[i].num_heads * self.regions[i].head_bytes for i in self.states)

    def traits(self) -> dict[str, str]:
        def dtypes(indices: list[int]) -> str:
            return "+".join(sorted({self.regions[index].dtype for index in indices}))

        shapes = [astuple(region) for region in self.regions]
        return {
            "cache_dtype": dtypes(self.rows),
            "state_dtype": dtypes(self.states),
            "cache_layout": sha256(json.dumps(shapes).encode()).hexdigest()[:16],
        }


def fingerprint(traits: Mapping[str, str]) -> str:
    return sha256(json.dumps(sorted(traits.items())).encode()).hexdigest()[:32]


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def page_runs(tokens: range, block_size: int) -> list[tuple[int, range]]:
    """Split a token range at page edges, into each page's index and the rows used within it."""
    pages = range(tokens.start // block_size, -(-tokens.stop // block_size)) if tokens else ()
    return [
        (page, overlap(range(block_size), range(tokens.start - at, tokens.stop - at)))
        for page in pages
        for at in [page * block_size]
    ]

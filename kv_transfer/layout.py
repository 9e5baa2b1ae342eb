"""What a snapshot consists of, in terms that do not depend on blocks or parallelism."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from kv_transfer.kinds import PACKED, STATE, CacheKind, SlidingWindow

Table = NDArray[np.int64]


@dataclass(frozen=True)
class Region:
    """One cached tensor of one layer, over all ranks."""

    name: str
    kind: CacheKind
    dtype: str
    num_heads: int
    head_bytes: int
    """Of one unit: a token's row, a packed page, or a state."""


@dataclass(frozen=True)
class Layout:
    regions: tuple[Region, ...]
    """By layer, in the same order on every worker."""

    @cached_property
    def by_kind(self) -> dict[CacheKind, list[int]]:
        found: dict[CacheKind, list[int]] = {}
        for index, region in enumerate(self.regions):
            found.setdefault(region.kind, []).append(index)
        return found

    @cached_property
    def num_heads(self) -> Table:
        return np.array([region.num_heads for region in self.regions], np.int64)

    @cached_property
    def head_bytes(self) -> Table:
        return np.array([region.head_bytes for region in self.regions], np.int64)

    def unit_bytes(self, kind: CacheKind) -> int:
        """Over all layers and heads."""
        return int((self.num_heads * self.head_bytes)[self.by_kind.get(kind, [])].sum())

    def row_bytes(self) -> int:
        """What each token adds to a snapshot."""
        prefixes = (kind for kind in self.by_kind if kind.is_prefix)
        return sum(self.unit_bytes(kind) // kind.unit_tokens for kind in prefixes)

    def state_bytes(self) -> int:
        """What a snapshot holds besides: its recurrent states, and its windows when full."""
        windows = (kind for kind in self.by_kind if isinstance(kind, SlidingWindow))
        return self.unit_bytes(STATE) + sum(self.unit_bytes(each) * each.reach for each in windows)

    def snapshot_bytes(self, num_tokens: int, first_row: int = 0) -> int:
        """Without the rows below `first_row`, a chunk's edge."""
        rows, kinds = range(first_row, num_tokens), self.by_kind
        return sum(len(kind.units(rows, num_tokens)) * self.unit_bytes(kind) for kind in kinds)

    def traits(self) -> dict[str, str]:
        states = {each.dtype for each in self.regions if each.kind == STATE}
        rows = {each.dtype for each in self.regions if each.kind not in (STATE, PACKED)}
        shapes = [
            (each.name, each.kind.trait, each.dtype, each.num_heads, each.head_bytes)
            for each in self.regions
        ]
        return {
            "cache_dtype": "+".join(sorted(rows)),
            "state_dtype": "+".join(sorted(states)),
            "cache_layout": sha256(json.dumps(shapes).encode()).hexdigest()[:16],
        }


def fingerprint(traits: Mapping[str, str]) -> str:
    return sha256(json.dumps(sorted(traits.items())).encode()).hexdigest()[:32]

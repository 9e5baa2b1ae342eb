"""Which part of a snapshot each rank of an engine holds.

Pipeline parallelism gives layers to stages. Within a stage, tensor parallelism gives heads to
ranks, and decode context parallelism deals the rows out among ranks that have the same heads.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kv_transfer.kinds import STATE, CacheKind
from kv_transfer.layout import Layout, Table


class Spread(NamedTuple):
    """One share of units that are dealt out `interleave` at a time.

    A rank keeps its share back to back, so a unit has a *position* among all, and an *index* in
    its share. For share 1 of 2, with an interleave of 2:

        position  0 1 2 3 4 5 6 7
        index         0 1     2 3
    """

    num_shares: int = 1
    interleave: int = 1
    share: int = 0

    @property
    def period(self) -> int:
        return self.num_shares * self.interleave

    def count(self, stop: int) -> int:
        """Of the share's units before position `stop`."""
        rounds, rest = divmod(stop, self.period)
        begun = rest - self.share * self.interleave
        return rounds * self.interleave + min(max(begun, 0), self.interleave)

    def within(self, positions: range) -> range:
        """The indices of the share's units among these."""
        return range(self.count(positions.start), self.count(positions.stop))

    def positions(self, indices: Table | int) -> Table:
        if self.num_shares == 1:
            return np.asarray(indices)
        rounds, rest = np.divmod(indices, self.interleave)
        return np.asarray(rounds * self.period + self.share * self.interleave + rest)

    def has(self, positions: Table) -> Table:
        return np.asarray(positions // self.interleave % self.num_shares == self.share)

    def indices(self, positions: Table) -> Table:
        """Of positions that the share has."""
        return positions // self.period * self.interleave + positions % self.interleave


@dataclass(frozen=True)
class Split:
    """How an engine divides a snapshot, beyond heads. The default does not."""

    num_stages: int = 1
    stages: tuple[int, ...] = ()
    """For each region, the stage that has it."""
    num_shares: tuple[int, ...] = ()
    """For each region, the ranks among which its rows are dealt out."""
    interleave: int = 1
    """In tokens."""


class Strand(NamedTuple):
    """Regions of which a rank holds the same tokens. They are read and checked together."""

    kind: CacheKind
    spread: Spread
    regions: tuple[int, ...]


@dataclass(frozen=True)
class Slice:
    """What one rank holds. Ranks count through the first stage, then the next."""

    layout: Layout
    rank: int = 0
    num_ranks: int = 1
    split: Split = Split()

    @property
    def stage_size(self) -> int:
        return self.num_ranks // self.split.num_stages

    @property
    def stage_ranks(self) -> range:
        first = self.rank - self.rank % self.stage_size
        return range(first, first + self.stage_size)

    @cached_property
    def of_ranks(self) -> list["Slice"]:
        return [replace(self, rank=rank) for rank in range(self.num_ranks)]

    @cached_property
    def first_heads(self) -> Table:
        """For each region. With more ranks than heads, as with MLA, neighbours hold the same."""
        return self.rank % self.stage_size * self.layout.num_heads // self.stage_size

    @cached_property
    def num_heads(self) -> Table:
        """For each region, or 0 if another stage has it."""
        is_held = np.array(self.split.stages or 0) == self.rank // self.stage_size
        return np.asarray(np.maximum(1, self.layout.num_heads // self.stage_size) * is_held)

    @cached_property
    def unit_bytes(self) -> Table:
        """For each region: the size of one head of a state, or of this rank's heads of a row."""
        sizes = self.layout.head_bytes * self.num_heads
        sizes[self.states] = self.layout.head_bytes[self.states]
        return sizes

    @cached_property
    def is_original(self) -> Table:
        """For each region, whether this rank holds it and no earlier rank holds the same bytes."""
        earlier = self.rank % self.stage_size - np.array(self.split.num_shares or 1)
        is_replica = earlier * self.layout.num_heads // self.stage_size == self.first_heads
        return np.asarray((self.num_heads > 0) & ~is_replica)

    @cached_property
    def states(self) -> Table:
        """The regions with a recurrent state."""
        regions = np.array(self.layout.by_kind.get(STATE, ()), np.int64)
        return regions[self.num_heads[regions] > 0]

    @cached_property
    def strands(self) -> list[Strand]:
        """All other regions."""
        found: dict[tuple[CacheKind, Spread], list[int]] = {}
        for kind, regions in self.layout.by_kind.items():
            for index in regions if kind != STATE else ():
                if self.num_heads[index]:
                    found.setdefault((kind, self.spread_of(index)), []).append(index)
        return [Strand(*place, tuple(regions)) for place, regions in found.items()]

    def spread_of(self, region: int) -> Spread:
        num_shares = self.split.num_shares[region] if self.split.num_shares else 1
        if num_shares == 1:
            return Spread()
        interleave = self.split.interleave // self.layout.regions[region].kind.unit_tokens
        return Spread(num_shares, interleave, self.rank % num_shares)

    def common_heads(self, other: "Slice") -> tuple[Table, Table]:
        """For each region: the first head that both hold, and their number."""
        first = np.maximum(self.first_heads, other.first_heads)
        stop = np.minimum(self.first_heads + self.num_heads, other.first_heads + other.num_heads)
        return first, np.maximum(stop - first, 0)

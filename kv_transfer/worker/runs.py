"""Pieces of a cache as tables of addresses.

A snapshot of 100,000 tokens lies in thousands of pieces. A tensor for each would cost tens of
milliseconds of the GIL, which the model's thread needs in order to launch its kernels.
"""

from collections.abc import Iterable, Sequence
from math import lcm
from typing import NamedTuple

import numpy as np

from kv_transfer.layout import Table

WORD = 8


class Runs(NamedTuple):
    """Columns, with one entry for each run of units that lie back to back in one region.

    A run of rows begins at an index in its rank's share, and a run of a state at a head.
    """

    region: Table
    first_unit: Table
    address: Table
    num_units: Table
    unit_bytes: Table

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]] | Table) -> "Runs":
        return cls(*np.asarray(rows, np.int64).reshape(-1, len(cls._fields)).T)

    @property
    def sizes(self) -> Table:
        return self.num_units * self.unit_bytes


def table_of(*columns: Table | int) -> Table:
    """One row for each element of the columns, which broadcast."""
    table = np.empty((*np.broadcast(*columns).shape, len(columns)), np.int64)
    for index, column in enumerate(columns):
        table[..., index] = column
    return table.reshape(-1, len(columns))


def join_tables(tables: Iterable[Table], num_columns: int) -> Table:
    return np.concatenate([np.empty((0, num_columns), np.int64), *tables])


def starts_of(sizes: Table) -> Table:
    """Where each lies, if they lie back to back."""
    return np.asarray(sizes.cumsum() - sizes)


class Strides(NamedTuple):
    """Runs of units that lie at even steps on both sides of a copy."""

    firsts: Table
    """Each run's first unit, among those given."""
    counts: Table
    source_step: int
    target_step: int


def find_strides(
    positions: Table, sources: Table, targets: Table, stretches: Table, periods: tuple[int, int]
) -> Strides:
    """Few runs that cover the given units, each within one of `stretches`, which have no holes.

    Each unit has a position, and an index on either side. Rows that are dealt out singly lie
    evenly only when taken one period apart, so each side's period is tried, and their product.
    """
    if periods == (1, 1):
        edges = np.flatnonzero(np.concatenate([[True], stretches[1:] != stretches[:-1], [True]]))
        return Strides(edges[:-1], edges[1:] - edges[:-1], 1, 1)
    best = None
    for period in sorted({1, *periods, lcm(*periods)}):
        order = np.argsort(positions % period, kind="stable")
        steps = np.diff([sources[order], targets[order]])
        usual = np.sort(steps)[:, steps.shape[1] // 2] if steps.size else np.ones(2, np.int64)
        usual = np.maximum(usual, 1)
        is_break = (steps != usual[:, None]).any(axis=0) | (np.diff(stretches[order]) != 0)
        starts = np.flatnonzero(np.append(True, is_break))
        if best is None or len(starts) < len(best.firsts):
            best = Strides(order[starts], np.diff(starts, append=len(order)), *usual.tolist())
    assert best is not None
    return best

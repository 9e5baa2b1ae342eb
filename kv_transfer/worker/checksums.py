"""Checksums that a GPU and a CPU compute alike, over any slice of a snapshot.

A unit (one token's row, or one head's state) is a vector of 64-bit words. Its sum is the dot
product with fixed odd weights, modulo 2**64, times an odd weight for its region and position. So
any one changed word shows, and so does a unit in the wrong place. Rows are then added up over
layers and 64 tokens. This finds accidents; it is no defence against a peer that lies.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from kv_transfer.layout import Table
from kv_transfer.slices import Spread, Strand
from kv_transfer.worker.copies import host_words
from kv_transfer.worker.reads import chunk_units
from kv_transfer.worker.runs import WORD, Runs, starts_of, table_of

Sums = NDArray[np.uint64]
QueuedSums = Callable[[], Sums]
"""On a GPU, the call waits for what its stream had queued by then."""


def row_checksums(runs: Runs, strand: Strand, units: range, device: torch.device) -> QueuedSums:
    """One for each chunk of `units`. Over all shares they add up to an undivided cache's."""
    chunk, spread = chunk_units(strand.kind), strand.spread
    numbers = spread.positions(runs.first_unit) - units.start
    return add_up_runs(runs, numbers, chunk, -(-len(units) // chunk), device, spread)


def state_checksums(runs: Runs, key: bytes, device: torch.device) -> QueuedSums:
    """One for each head."""
    numbers = starts_of(runs.num_units)
    sums = add_up_runs(runs, numbers, 1, int(runs.num_units.sum()), device, Spread())
    return lambda: with_key(sums(), key)


def with_key(sums: Sums, key: bytes) -> Sums:
    """With the key mixed in, one request's state never passes as another's."""
    return sums + np.uint64(int.from_bytes(key[:8], "little"))


def add_up_runs(
    runs: Runs, numbers: Table, group: int, num_totals: int, device: torch.device, spread: Spread
) -> QueuedSums:
    """`numbers` has one for each run's first unit. Every `group` numbers share a total."""
    places = (runs.region + 1 << 32) + spread.positions(runs.first_unit)
    turn = runs.first_unit % spread.interleave, spread.interleave, spread.period - spread.interleave
    table = table_of(runs.address, runs.num_units, runs.unit_bytes // WORD, places, numbers, *turn)
    if len(table) and device.type == "cuda":
        from kv_transfer.worker.kernels import add_up

        queued = add_up(table, group, num_totals, device)
        return lambda: queued().numpy().view(np.uint64)
    sums = add_up_on_host(table, group, num_totals)
    return lambda: sums


def add_up_on_host(table: Table, group: int, num_totals: int) -> Sums:
    """The reference that the GPU's kernel is tested against.

    Each row is a run's address, units and words; its first unit's place, number among all units,
    and phase; an interleave; and the gap that follows each interleave's worth of units. Every
    `group` consecutive numbers share a total.
    """
    by_number = np.zeros(num_totals * group, np.uint64)
    for address, num_units, num_words, place, number, phase, interleave, gap in table.tolist():
        words = host_words(address, num_units, num_words * WORD, num_words * WORD)
        products = np.einsum("uw,w->u", words, _word_weights(num_words))
        offsets = np.arange(num_units)
        if gap:
            offsets += (phase + offsets) // interleave * gap
        by_number[number + offsets] += products * _odd_weights((place + offsets).view(np.uint64))
    totals: Sums = by_number.reshape(-1, group).sum(axis=1, dtype=np.uint64)
    return totals


@cache
def _word_weights(num_words: int) -> Sums:
    return _odd_weights(np.arange(num_words, dtype=np.uint64))


def _odd_weights(counters: Sums) -> Sums:
    """SplitMix64 of each counter, with the lowest bit set."""
    mixed = (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    weights: Sums = (mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)
    return weights

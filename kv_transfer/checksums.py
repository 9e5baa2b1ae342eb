"""Checksums that a GPU and a CPU compute alike, over any slice of a snapshot.

A unit (one token's row, or one head's state) is a vector of 64-bit words. Its sum is the dot
product with fixed odd weights, modulo 2**64, times an odd weight for its region and position. So
any one changed word shows, and so does a unit in the wrong place. Rows are then added up over
layers and 64 tokens. This finds accidents; it is no defence against a peer that lies.
"""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from cluster_api.keys import CHUNK_TOKENS

Sums = NDArray[np.uint64]


class Span(NamedTuple):
    """Consecutive units of one region, as contiguous bytes [unit, byte]."""

    region: int
    first_unit: int
    data: Tensor


def row_checksums(spans: Sequence[Span], tokens: range) -> Sums:
    """One for each chunk of `tokens`, which starts at a chunk's edge."""
    numbers = [span.first_unit - tokens.start for span in spans]
    return _add_up(spans, numbers, CHUNK_TOKENS, -(-len(tokens) // CHUNK_TOKENS))


def state_checksums(spans: Sequence[Span], key: bytes) -> Sums:
    """One for each head. With the key mixed in, one request's state never passes as another's."""
    *numbers, num_heads = accumulate((len(span.data) for span in spans), initial=0)
    return _add_up(spans, numbers, 1, num_heads) + np.uint64(int.from_bytes(key[:8], "little"))


def _add_up(spans: Sequence[Span], numbers: Sequence[int], group: int, num_totals: int) -> Sums:
    """`numbers` has each span's first. Every `group` consecutive numbers share a total."""
    placed = [
        (span.data, (span.region + 1 << 32) + span.first_unit, number)
        for span, number in zip(spans, numbers, strict=True)
    ]
    if spans and spans[0].data.is_cuda:
        from kv_transfer.checksum_kernel import add_up

        return add_up(placed, group, num_totals).numpy().view(np.uint64)
    return add_up_on_host(placed, group, num_totals)


def add_up_on_host(spans: Sequence[tuple[Tensor, int, int]], group: int, num_totals: int) -> Sums:
    """The reference that the GPU's kernel is tested against."""
    by_number = np.zeros(num_totals * group, np.uint64)
    for data, place, number in spans:
        words = data.numpy().view(np.uint64)
        products = np.einsum("uw,w->u", words, _word_weights(words.shape[1]))
        places = np.arange(place, place + len(words), dtype=np.uint64)
        by_number[number : number + len(words)] += products * _odd_weights(places)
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

"""Checksums that a GPU and a CPU compute alike, over any slice of a snapshot.

A unit (one token's row, or one head's state) is a vector of 64-bit words. Its sum is the dot
product with fixed odd weights, modulo 2**64, times an odd weight for its region and position. So
any one changed word shows, and so does a unit in the wrong place. Rows are then added up over
layers and 64 tokens. This finds accidents; it is no defence against a peer that lies.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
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
    totals = np.zeros(len(tokens) - len(tokens) % -CHUNK_TOKENS, np.uint64)
    sums, position = _unit_sums(spans), 0
    for span in spans:
        start, count = span.first_unit - tokens.start, len(span.data)
        totals[start : start + count] += sums[position : position + count]
        position += count
    chunks: Sums = totals.reshape(-1, CHUNK_TOKENS).sum(axis=1, dtype=np.uint64)
    return chunks


def state_checksums(spans: Sequence[Span], key: bytes) -> Sums:
    """One for each head. With the key mixed in, one request's state never passes as another's."""
    return _unit_sums(spans) + np.uint64(int.from_bytes(key[:8], "little"))


def _unit_sums(spans: Sequence[Span]) -> Sums:
    if not spans:
        return np.zeros(0, np.uint64)
    if spans[0].data.is_cuda:
        on_device = [
            (words * _device_weights(words.shape[1], words.device)).sum(dim=1)
            for words in (span.data.view(torch.int64) for span in spans)
        ]
        products = torch.cat(on_device).cpu().numpy().view(np.uint64)
    else:
        products = np.concatenate(
            [
                np.einsum("uw,w->u", words, _word_weights(words.shape[1]))
                for words in (span.data.numpy().view(np.uint64) for span in spans)
            ]
        )
    places = [
        np.arange(len(span.data), dtype=np.uint64) + ((span.region + 1 << 32) + span.first_unit)
        for span in spans
    ]
    return products * _odd_weights(np.concatenate(places))


@cache
def _word_weights(num_words: int) -> Sums:
    return _odd_weights(np.arange(num_words, dtype=np.uint64))


@cache
def _device_weights(num_words: int, device: torch.device) -> Tensor:
    return torch.from_numpy(_word_weights(num_words).view(np.int64)).to(device)


def _odd_weights(counters: Sums) -> Sums:
    """SplitMix64 of each counter, with the lowest bit set."""
    mixed = (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    weights: Sums = (mixed ^ (mixed >> np.uint64(31))) | np.uint64(1)
    return weights

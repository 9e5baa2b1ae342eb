"""Checking a long list of token ids, at about the cost of one copy."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def packed_ids(given: Any) -> "array[int] | None":
    """None unless `given` is a list of integers that each fit 32 bits, and is not empty."""
    packed = array("I")
    try:
        packed.fromlist(given)
    except (TypeError, OverflowError):
        return None
    return packed or None


def by_largest(validate: Callable[..., None]) -> Callable[..., None]:
    """vLLM's range check, shown only the id that could fail it."""

    def check(token_ids: Sequence[int], **options: Any) -> None:
        packed = token_ids if isinstance(token_ids, array) else packed_ids(token_ids)
        validate([int(np.asarray(packed).max())] if packed else token_ids, **options)

    return check

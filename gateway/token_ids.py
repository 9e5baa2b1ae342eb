"""Making and checking a long list of token ids, at about the cost of one copy."""

from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_list(packed: bytes) -> list[int]:
    """Of shared objects: making and freeing one for each token would take twice as long."""
    ids = np.frombuffer(packed, np.uint32)
    result: list[int] = _integers(int(ids.max(initial=0)).bit_length()).take(ids).tolist()
    return result


@cache
def _integers(num_bits: int) -> NDArray[np.object_]:
    return np.arange(1 << num_bits).astype(object)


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
        packed = packed_ids(token_ids)
        validate([int(np.asarray(packed).max())] if packed else token_ids, **options)

    return check

"""Checking and packing a long list of token ids, at about the cost of one copy."""

from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

_SLICE_IDS = 1 << 18  # a few milliseconds of the GIL


class TokenIds(list[int]):
    """A prompt as the list that vLLM wants, with its packed form. Nothing may change it.

    A slice of it, such as a truncated prompt, is a plain list again.
    """

    def __init__(self, given: list[int]) -> None:
        """Raises TypeError or OverflowError unless each is an integer that fits 32 bits."""
        self.packed = array("I")
        for start in range(0, len(given), _SLICE_IDS):
            part = given[start : start + _SLICE_IDS] if len(given) > _SLICE_IDS else given
            self.packed.fromlist(part)
            self.extend(part)


def read_token_ids(given: Any) -> TokenIds | None:
    """None unless `given` is a list of integers that each fit 32 bits, and is not empty."""
    with suppress(TypeError, OverflowError):
        if given and isinstance(given, list):
            return TokenIds(given)
    return None


def as_packed(token_ids: Sequence[int]) -> "array[int]":
    """Not a copy if they are packed already. Raises TypeError or OverflowError."""
    if isinstance(token_ids, TokenIds):
        return token_ids.packed
    return token_ids if isinstance(token_ids, array) else array("I", token_ids)


def by_largest(validate: Callable[..., None]) -> Callable[..., None]:
    """vLLM's range check, shown only the id that could fail it."""

    def check(token_ids: Sequence[int], **options: Any) -> None:
        with suppress(TypeError, OverflowError):
            if token_ids and isinstance(token_ids, list | array):
                token_ids = [int(np.asarray(as_packed(token_ids)).max())]
        validate(token_ids, **options)

    return check

"""Indexes from a prompt's keys to what is known of its prefixes, whatever their number."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import Generic, TypeVar

from cluster_api.keys import PrefixKeys, count_shared_tokens

T = TypeVar("T")


class PrefixIndex(Generic[T]):
    """Values by the key of an exact prefix, in the order in which they were added."""

    def __init__(self) -> None:
        self.values: dict[bytes, T] = {}
        self._places: dict[bytes, tuple[bytes, int]] = {}
        self._lengths: dict[bytes, Counter[int]] = {}
        """By anchor. An anchor has at most 64 lengths, however many prefixes share it."""

    def add(self, key: bytes, anchor: bytes, num_tokens: int, value: T) -> None:
        self.discard(key)
        self.values[key], self._places[key] = value, (anchor, num_tokens)
        self._lengths.setdefault(anchor, Counter())[num_tokens] += 1

    def discard(self, key: bytes) -> None:
        if key not in self.values:
            return
        del self.values[key]
        anchor, num_tokens = self._places.pop(key)
        lengths = self._lengths[anchor]
        lengths[num_tokens] -= 1
        if not lengths[num_tokens]:
            del lengths[num_tokens]
        if not lengths:
            del self._lengths[anchor]

    def prefixes_of(self, keys: PrefixKeys, max_tokens: int) -> Iterator[T]:
        """The longest first."""
        max_tokens = min(max_tokens, len(keys))
        for anchor in filter(self._lengths.__contains__, reversed(keys.chain)):
            for num_tokens in sorted(self._lengths[anchor], reverse=True):
                if num_tokens <= max_tokens and (key := keys.at(num_tokens)) in self.values:
                    yield self.values[key]


class ChainIndex(Generic[T]):
    """Chains in sorted order, where the one that shares most with a prompt is next to it."""

    def __init__(self) -> None:
        self._order: list[bytes] = []
        self._entries: list[tuple[list[bytes], T]] = []

    def add(self, chain: list[bytes], key: bytes, value: T) -> None:
        name = b"".join([*chain, key])
        position = bisect_left(self._order, name)
        self._order.insert(position, name)
        self._entries.insert(position, (chain, value))

    def remove(self, chain: list[bytes], key: bytes) -> None:
        position = bisect_left(self._order, b"".join([*chain, key]))
        del self._order[position], self._entries[position]

    def starting_with(self, chain: list[bytes]) -> Iterator[T]:
        start = b"".join(chain)
        for position in range(bisect_left(self._order, start), len(self._order)):
            if not self._order[position].startswith(start):
                break
            yield self._entries[position][1]

    def closest(self, chain: list[bytes]) -> tuple[T | None, int]:
        """With the tokens, in whole chunks, that it shares with `chain`."""
        position = bisect_left(self._order, b"".join(chain))
        best, most = None, 0
        for other, value in self._entries[max(position - 1, 0) : position + 1]:
            if (shared := count_shared_tokens(other, chain)) > most:
                best, most = value, shared
        return best, most

"""Where each prompt can be resumed, as the workers last reported.

A snapshot may end at any token, and hashing a prompt at every token would be slow. So a snapshot
is filed under its anchor, the key of its whole chunks, with the count of tokens past it. A lookup
hashes the prompt only at those lengths.

Keys are held as 64-bit hashes. A collision costs one failed pull: workers check the whole key.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from itertools import compress, count
from typing import NamedTuple

from cluster_api.keys import CHUNK_TOKENS, PrefixKeys
from cluster_api.proto.worker_pb2 import SnapshotInfo

POOL_PREFIX = "pool:"
"""With a group's name after it, the holder of what that group's workers wrote to the pool."""

MAX_POOL_HINTS = 500_000
"""The pool evicts without telling anyone, so the oldest hints are dropped."""


class Resumable(NamedTuple):
    num_tokens: int
    key: bytes


class SnapshotIndex:
    """Owns the map from snapshots' keys to their holders: workers, and each group's pool.

    Called only on the router's event loop. A key is in `_holders` exactly while some holder's
    `_places` has it, and then has one byte in its anchor's `_tails`. An entry may be out of date:
    that costs a failed pull, never a wrong answer.
    """

    def __init__(self, max_pool_hints: int = MAX_POOL_HINTS) -> None:
        self._max_pool_hints = max_pool_hints
        self._holders: dict[int, tuple[str, ...]] = {}
        self._tails: dict[int, bytes] = {}
        """By anchor: for each key under it, one byte that counts the tokens past the anchor."""
        self._places: dict[str, dict[int, int]] = {}
        """By holder and key: `anchor * CHUNK_TOKENS + tail`."""
        self._on_host: dict[str, set[int]] = {}
        """By worker: the keys that only its host tier has."""
        self.num_changes = 0
        """While it stays the same, so does every lookup."""

    def __len__(self) -> int:
        return sum(map(len, self._places.values()))

    def update(self, holder: str, evicted: Iterable[bytes], stored: Iterable[SnapshotInfo]) -> None:
        self.num_changes += 1
        is_pool, alone = holder.startswith(POOL_PREFIX), (holder,)
        if holder not in self._places:
            self._places[holder] = OrderedDict() if is_pool else {}
        places = self._places[holder]
        for key in evicted:
            self._remove(holder, hash(key))
        for info in stored:
            name, anchor, tail = hash(info.key), hash(info.anchor), info.num_tokens % CHUNK_TOKENS
            self._remove(holder, name)
            places[name] = anchor * CHUNK_TOKENS + tail
            if info.is_on_host:
                self._on_host.setdefault(holder, set()).add(name)
            if name not in self._holders:
                self._tails[anchor] = self._tails.get(anchor, b"") + bytes([tail])
            self._holders[name] = self._holders.get(name, ()) + alone
        while is_pool and len(places) > self._max_pool_hints:
            self._remove(holder, next(iter(places)))

    def forget(self, holder: str) -> None:
        self.num_changes += 1
        for name in list(self._places.get(holder, ())):
            self._remove(holder, name)
        self._places.pop(holder, None)
        self._on_host.pop(holder, None)

    def find_on_host(self, found: Mapping[str, Resumable]) -> set[str]:
        """The holders that would first have to reload these snapshots."""
        on_host = self._on_host.get
        return {holder for holder, (_, key) in found.items() if hash(key) in on_host(holder, ())}

    def holders(self, key: bytes) -> tuple[str, ...]:
        return self._holders.get(hash(key), ())

    def lookup(self, keys: PrefixKeys, below: int | None = None) -> dict[str, Resumable]:
        """Each holder's longest snapshot that is shorter than `below`, or than the prompt."""
        found: dict[str, Resumable] = {}
        num_tokens = len(keys) if below is None else below
        for chunk in compress(count(), map(self._tails.__contains__, map(hash, keys.chain))):
            tails = self._tails[hash(keys.chain[chunk])]
            for tail in sorted(set(tails)) if len(tails) < CHUNK_TOKENS else range(CHUNK_TOKENS):
                if (length := chunk * CHUNK_TOKENS + tail) < num_tokens:
                    key = keys.at(length)
                    found.update(dict.fromkeys(self.holders(key), Resumable(length, key)))
        return found

    def _remove(self, holder: str, name: int) -> None:
        place = self._places[holder].pop(name, None)
        if place is None:
            return
        if on_host := self._on_host.get(holder):
            on_host.discard(name)
        if others := tuple(other for other in self._holders.pop(name) if other != holder):
            self._holders[name] = others
            return
        anchor, tail = divmod(place, CHUNK_TOKENS)
        if tails := self._tails.pop(anchor).replace(bytes([tail]), b"", 1):
            self._tails[anchor] = tails

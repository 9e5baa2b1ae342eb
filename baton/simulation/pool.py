"""A model of Mooncake Store, as the pool uses it."""

from collections import Counter, OrderedDict
from itertools import islice
from typing import NamedTuple

from baton.simulation.hardware import Machine
from cluster_api.keys import CHUNK_TOKENS, PrefixKeys
from cluster_api.proto.worker_pb2 import SnapshotInfo
from kv_transfer.scheduler.prefixes import PrefixIndex

# A turn writes two states, so this reaches back over the two turns before it.
_MAX_SUPERSEDED = 4


class _PoolEntry(NamedTuple):
    key: bytes
    pages: list[bytes]
    """Named by their content, so that entries share them."""
    is_checkpoint: bool


class SimulatedPool:
    """Owns the entries that all simulated workers share, and never exceeds its capacity.

    A session's newest state replaces its earlier ones, and the least recently used are evicted.
    """

    def __init__(self, capacity_bytes: int, machine: Machine) -> None:
        self.capacity_bytes, self._machine = capacity_bytes, machine
        self._entries = OrderedDict[bytes, _PoolEntry]()
        self._prefixes = PrefixIndex[_PoolEntry]()
        self._num_holders = Counter[bytes]()
        self._removed: list[bytes] = []

    def take_removed(self) -> list[bytes]:
        """Since the last call."""
        removed, self._removed = self._removed, []
        return [key for key in removed if key not in self._entries]

    def read(self, keys: PrefixKeys, num_tokens: int) -> bool:
        """Whether that state is there."""
        if is_there := (key := keys.at(num_tokens)) in self._entries:
            self._entries.move_to_end(key)
        return is_there

    def supersede(self, keys: PrefixKeys, max_tokens: int) -> None:
        """Remove the states of a session's turns within `max_tokens`."""
        for entry in list(islice(self._prefixes.prefixes_of(keys, max_tokens), _MAX_SUPERSEDED)):
            if entry.is_checkpoint:
                self._entries.move_to_end(entry.key)
            else:
                self._remove(entry.key)

    def write(self, keys: PrefixKeys, num_tokens: int, is_checkpoint: bool) -> list[SnapshotInfo]:
        """Returns what the writer tells the router: nothing if the entry was there."""
        key, anchor = keys.at(num_tokens), keys.chain[num_tokens // CHUNK_TOKENS]
        if key in self._entries or not num_tokens:
            return []
        stride = self._machine.page_tokens // CHUNK_TOKENS
        pages = [*keys.chain[stride : (num_tokens - 1) // CHUNK_TOKENS + 1 : stride], key]
        entry = self._entries[key] = _PoolEntry(key, pages, is_checkpoint)
        self._prefixes.add(key, anchor, num_tokens, entry)
        self._num_holders.update(pages)
        while self._num_bytes > self.capacity_bytes:
            self._remove(next(iter(self._entries)))
        is_kept = key in self._entries
        return [SnapshotInfo(key=key, anchor=anchor, num_tokens=num_tokens)] if is_kept else []

    @property
    def _num_bytes(self) -> int:
        page_bytes = self._machine.page_tokens * self._machine.row_bytes
        return len(self._num_holders) * page_bytes + len(self._entries) * self._machine.state_bytes

    def _remove(self, key: bytes) -> None:
        entry = self._entries.pop(key)
        self._removed.append(key)
        self._prefixes.discard(key)
        for page in entry.pages:
            if (count := self._num_holders.pop(page)) > 1:
                self._num_holders[page] = count - 1

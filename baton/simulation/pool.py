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

    It evicts the states that a session has moved past, then the least recently used. As with the
    real pool, nobody is told of an eviction.
    """

    def __init__(self, capacity_bytes: int, machine: Machine) -> None:
        self.capacity_bytes, self._machine = capacity_bytes, machine
        self._entries = OrderedDict[bytes, _PoolEntry]()
        self._prefixes = PrefixIndex[_PoolEntry]()
        self._num_holders = Counter[bytes]()

    def read(self, keys: PrefixKeys, num_tokens: int) -> bool:
        """Whether that state is there."""
        if is_there := keys.at(num_tokens) in self._entries:
            self.touch(keys, num_tokens)
        return is_there

    def touch(self, keys: PrefixKeys, max_tokens: int) -> None:
        """The longest state within `max_tokens` goes last, and its session's earlier ones first."""
        found = islice(self._prefixes.prefixes_of(keys, max_tokens), _MAX_SUPERSEDED)
        for index, entry in enumerate(found):
            if index == 0 or not entry.is_checkpoint:
                self._entries.move_to_end(entry.key, last=index == 0)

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
            self._evict_one()
        is_kept = key in self._entries
        return [SnapshotInfo(key=key, anchor=anchor, num_tokens=num_tokens)] if is_kept else []

    @property
    def _num_bytes(self) -> int:
        page_bytes = self._machine.page_tokens * self._machine.row_bytes
        return len(self._num_holders) * page_bytes + len(self._entries) * self._machine.state_bytes

    def _evict_one(self) -> None:
        key, entry = self._entries.popitem(last=False)
        self._prefixes.discard(key)
        for page in entry.pages:
            if (count := self._num_holders.pop(page)) > 1:
                self._num_holders[page] = count - 1

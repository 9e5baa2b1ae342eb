"""A worker's copy of the pool's directory, and the changes that routers have not heard."""

from collections.abc import Iterator
from typing import Protocol

from cluster_api.keys import PrefixKeys
from cluster_api.proto.worker_pb2 import SnapshotInfo
from kv_transfer.pool.directory_protocol import Bulletin, Update
from kv_transfer.pool.names import PooledSnapshot
from kv_transfer.scheduler.prefixes import PrefixIndex


class DirectoryChannel(Protocol):
    def send(self, update: Update) -> int:
        """Returns the number that a bulletin's `num_heard` reaches once it has this update."""

    def receive(self) -> list[tuple[Bulletin, Update]]: ...


class PoolDirectory:
    """Owns this worker's list of the pool's whole entries, on the engine's thread.

    A bulletin never undoes a change of this worker's that the directory had yet to hear of.
    """

    def __init__(self, channel: DirectoryChannel | None) -> None:
        self._channel = channel
        self.entries: dict[bytes, PooledSnapshot] = {}
        self.is_up = False
        self._by_end, self._by_history = PrefixIndex[PooledSnapshot](), PrefixIndex[set[bytes]]()
        self._for_routers: Update = {}
        self._unheard: dict[bytes, int] = {}
        """By key, the number of this worker's last update of it."""

    def change(self, update: Update) -> None:
        """What this worker has seen for itself."""
        self._apply(update)
        self._for_routers |= update
        if update and self._channel:
            self._unheard |= dict.fromkeys(update, self._channel.send(update))

    def longest_prefix(self, keys: PrefixKeys, max_tokens: int) -> PooledSnapshot | None:
        return next(self._by_end.prefixes_of(keys, max_tokens), None)

    def turns_within(self, keys: PrefixKeys, max_tokens: int) -> Iterator[PooledSnapshot]:
        """The entries whose turn's history is a prefix of these tokens."""
        for of_history in self._by_history.prefixes_of(keys, max_tokens):
            yield from map(self.entries.__getitem__, of_history)

    def take_changes(self) -> tuple[list[bytes], list[SnapshotInfo]]:
        """The keys that left, and the entries that came."""
        for bulletin, update in self._channel.receive() if self._channel else ():
            self._hear(bulletin, update)
        changes, self._for_routers = self._for_routers, {}
        gone = [key for key, entry in changes.items() if entry is None]
        return gone, [_info(entry) for entry in changes.values() if entry]

    def infos(self) -> list[SnapshotInfo]:
        return [_info(entry) for entry in self.entries.values()]

    def _hear(self, bulletin: Bulletin, update: Update) -> None:
        self.is_up = bulletin.is_up
        self._unheard = {key: n for key, n in self._unheard.items() if n > bulletin.num_heard}
        if bulletin.is_whole:
            update = dict.fromkeys(self.entries) | update
        news = {k: entry for k, entry in update.items() if k not in self._unheard}
        news = {k: entry for k, entry in news.items() if self.entries.get(k) != entry}
        self._apply(news)
        if bulletin.is_for_routers:
            self._for_routers |= news

    def _apply(self, update: Update) -> None:
        for key, entry in update.items():
            old = self.entries.pop(key, None)
            self._by_end.discard(key)
            if old and old.history:
                (others := self._by_history.values[old.history.key]).remove(key)
                if not others:
                    self._by_history.discard(old.history.key)
            if entry is None:
                continue
            self.entries[key] = entry
            self._by_end.add(key, entry.end.parent, entry.end.num_tokens, entry)
            if history := entry.history:
                if history.key not in self._by_history.values:
                    self._by_history.add(history.key, history.parent, history.num_tokens, set())
                self._by_history.values[history.key].add(key)


def _info(entry: PooledSnapshot) -> SnapshotInfo:
    return SnapshotInfo(key=entry.end.key, anchor=entry.end.parent, num_tokens=entry.end.num_tokens)

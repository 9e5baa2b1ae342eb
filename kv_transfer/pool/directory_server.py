"""The one directory of the pool's whole entries. `baton store` runs it beside the master.

Workers tell it what they write and remove, and it passes that on. The store announces neither
evictions nor a member's death, so the directory watches the master's counters:

    evictions     it asks after the oldest entries, until it finds a batch that is all there
    members       it lists the pool at once
    objects       it lists the pool, as often as a small share of a core allows

Beside a master that has no directory, a worker runs one for itself:
`python -m kv_transfer.pool.directory_server MASTER DESCRIPTOR`.
"""

import asyncio
import contextlib
import logging
import random
import signal
import socket
import sys
import time
from dataclasses import dataclass, field

from cluster_api.exits import end_with_parent
from kv_transfer.pool.directory_protocol import (
    Bulletin,
    Subscription,
    Update,
    decode_update,
    encode_update,
)
from kv_transfer.pool.master import MASTER_ERRORS, MasterCounts, MasterView
from kv_transfer.pool.names import MARKER, ObjectNames, PooledSnapshot

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
# Of a core, for listings. The master spends about as much again.
MAX_LISTING_SHARE = 0.004
_PROBE_ENTRIES = 24
_NUM_ANNOUNCERS = 8
_MAX_BUFFER_BYTES = 64 << 20


@dataclass(eq=False)
class _Subscriber:
    writer: asyncio.StreamWriter
    period_seconds: float
    num_heard: int = 0
    has_entries: bool = False


@dataclass
class _Group:
    """The entries of one fingerprint, the least recently written first."""

    entries: dict[bytes, PooledSnapshot] = field(default_factory=dict)
    unsent: Update = field(default_factory=dict)
    told: set[bytes] = field(default_factory=set)
    """Keys that workers have spoken of since the master was last asked."""
    subscribers: list[_Subscriber] = field(default_factory=list)
    is_listed: bool = False

    def apply(self, update: Update) -> None:
        for key, entry in update.items():
            self.entries.pop(key, None)
            if entry:
                self.entries[key] = entry
        self.unsent |= update

    def correct(self, found: Update) -> None:
        """By the master's answer, which never undoes what a worker said after the question."""
        news = (key for key, entry in found.items() if self.entries.get(key) != entry)
        self.apply({key: found[key] for key in news if key not in self.told})


class DirectoryServer:
    """Owns the entries of each fingerprint that has a worker. For one event loop.

    An entry leaves only on a worker's word or the master's answer, never because none came.
    """

    def __init__(self, master: MasterView) -> None:
        self._master, self._groups = master, dict[ObjectNames, _Group]()
        self._is_up = self._was_up = False
        self._counts: MasterCounts | None = None
        self._is_listing_due, self._may_list_at = False, 0.0
        self._has_newcomer = asyncio.Event()

    async def serve(self, listener: socket.socket) -> None:
        async with await asyncio.start_server(self._talk, sock=listener, limit=_MAX_BUFFER_BYTES):
            await self._keep_up()

    async def serve_one(self, connection: socket.socket) -> None:
        keeping_up = asyncio.create_task(self._keep_up())
        await self._talk(*await asyncio.open_connection(sock=connection, limit=_MAX_BUFFER_BYTES))
        keeping_up.cancel()

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        malformed = ValueError, TypeError, KeyError, AttributeError
        with contextlib.closing(writer), contextlib.suppress(OSError, *malformed):
            names, period_seconds = Subscription.decode(await reader.readline())
            group = self._groups.setdefault(names, _Group())
            group.subscribers.append(subscriber := _Subscriber(writer, period_seconds))
            if group.is_listed:
                self._send(group, subscriber, b"", is_for_routers=True)
            else:
                writer.write(Bulletin(is_up=False).encode() + encode_update({}))
                self._has_newcomer.set()
            try:
                async for line in reader:
                    group.apply(update := decode_update(line))
                    group.told.update(update)
                    subscriber.num_heard += 1
                    self._is_listing_due = True  # a read that failed may have been wrong
            finally:
                group.subscribers.remove(subscriber)
                if not group.subscribers:
                    del self._groups[names]

    async def _keep_up(self) -> None:
        while True:
            self._has_newcomer.clear()
            if self._groups:
                await self._check()
                self._publish()
            periods = (s.period_seconds for g in self._groups.values() for s in g.subscribers)
            pause = min(periods, default=None) if self._is_up else _RETRY_SECONDS
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._has_newcomer.wait(), pause)

    async def _check(self) -> None:
        try:
            old, new = self._counts, await asyncio.to_thread(self._master.count)
        except MASTER_ERRORS:
            self._is_up, self._counts = False, None
            return
        self._is_up, self._is_listing_due = True, self._is_listing_due or new != old
        is_urgent = old is None or new.members != old.members
        is_urgent |= not all(group.is_listed for group in self._groups.values())
        try:
            if is_urgent or (self._is_listing_due and time.monotonic() >= self._may_list_at):
                await self._list()
            elif old and new.num_evictions != old.num_evictions:
                for names, group in list(self._groups.items()):
                    await self._probe(names, group)
            self._counts = new
        except MASTER_ERRORS as error:
            self._is_listing_due = True
            logger.warning(
                "the pool could not be listed, so its directory stays as it is: %s", error
            )

    async def _list(self) -> None:
        groups, self._is_listing_due = dict(self._groups), False
        for group in groups.values():
            group.told.clear()

        def find_entries() -> list[list[PooledSnapshot]]:
            started, listed = time.thread_time(), self._master.list_names()
            found = [names.whole_entries(listed) for names in groups]
            self._may_list_at = (
                time.monotonic() + (time.thread_time() - started) / MAX_LISTING_SHARE
            )
            return found

        for group, found in zip(
            groups.values(), await asyncio.to_thread(find_entries), strict=True
        ):
            group.correct(dict.fromkeys(group.entries) | {entry.end.key: entry for entry in found})
            group.is_listed = True

    async def _probe(self, names: ObjectNames, group: _Group) -> None:
        """The store evicts what was touched longest ago, and an entry's state before the rest."""
        group.told.clear()
        entries, part = list(group.entries.values()), (*names.state_parts, MARKER)[0]
        for first in range(0, len(entries), _PROBE_ENTRIES):
            batch = entries[first : first + _PROBE_ENTRIES]
            asked = [names.in_format(entry.version).of(part, entry.end) for entry in batch]
            held = await asyncio.to_thread(self._master.holds, asked)
            group.correct(
                {e.end.key: None for e, is_held in zip(batch, held, strict=True) if not is_held}
            )
            if all(held):
                return
            # Those that outlasted their neighbours are in use, and so go to the back.
            for entry in batch:
                if kept := group.entries.pop(entry.end.key, None):
                    group.entries[entry.end.key] = kept

    def _publish(self) -> None:
        has_turned, self._was_up = self._is_up != self._was_up, self._is_up
        for group in (group for group in self._groups.values() if group.is_listed):
            everyone, update = group.subscribers, encode_update(group.unsent)
            # Routers hear every worker, so a few are enough.
            announcers = set(random.sample(everyone, min(_NUM_ANNOUNCERS, len(everyone))))
            for subscriber in everyone:
                if group.unsent or has_turned or not subscriber.has_entries:
                    self._send(group, subscriber, update, subscriber in announcers)
            group.unsent = {}

    def _send(self, group: _Group, to: _Subscriber, update: bytes, is_for_routers: bool) -> None:
        is_whole, to.has_entries = not to.has_entries, True
        if is_whole:
            update = encode_update(dict(group.entries))
        bulletin = Bulletin(self._is_up, is_whole, is_for_routers or is_whole, to.num_heard)
        if to.writer.transport.get_write_buffer_size() > _MAX_BUFFER_BYTES:
            to.writer.transport.abort()  # it has stopped reading, and starts afresh if it wakes
        else:
            to.writer.write(bulletin.encode() + update)


if __name__ == "__main__":
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    server = DirectoryServer(MasterView(sys.argv[1]))
    asyncio.run(server.serve_one(socket.socket(fileno=int(sys.argv[2]))))

"""What the pool holds, as far as this worker knows, and the changes that routers have not heard."""

import json
import queue
import subprocess
import sys
import threading
import time
from dataclasses import asdict

from cluster_api.channels import join_address
from cluster_api.config.pool import PoolConfig
from cluster_api.proto.worker_pb2 import SnapshotInfo
from kv_transfer.pool.mooncake import split_address
from kv_transfer.pool.names import ChainLink, ObjectNames

Listing = tuple[float, list[ChainLink] | None]
"""When it began, and the whole entries; None if the store did not answer."""

# Another worker that lost sight of the pool has told the routers that it is empty.
_REPEAT_SECONDS = 60.0


class PoolDirectory:
    """Owns this worker's list of the pool's whole entries, on the engine's thread.

    Only `listings` is for other threads. A listing never undoes what was seen after it began.
    """

    def __init__(self) -> None:
        self.entries: dict[bytes, ChainLink] = {}
        self.is_up = False
        self.listings: queue.SimpleQueue[Listing] = queue.SimpleQueue()
        self._changes: dict[bytes, ChainLink | None] = {}
        self._known_at: dict[bytes, float] = {}
        """What this worker saw for itself, which an older listing must not undo."""
        self._repeated_at = 0.0

    def add(self, entry: ChainLink, now: float) -> None:
        self.entries[entry.key] = self._changes[entry.key] = entry
        self._known_at[entry.key] = now

    def remove(self, key: bytes, now: float) -> None:
        self.entries.pop(key, None)
        self._changes[key], self._known_at[key] = None, now

    def take_changes(self) -> tuple[list[bytes], list[SnapshotInfo]]:
        """The keys that left, and the entries that came."""
        while not self.listings.empty():
            self._apply(*self.listings.get())
        changes, self._changes = self._changes, {}
        gone = [key for key, entry in changes.items() if entry is None]
        return gone, [_info(entry) for entry in changes.values() if entry]

    def infos(self) -> list[SnapshotInfo]:
        return [_info(entry) for entry in self.entries.values()]

    def _apply(self, started: float, listed: list[ChainLink] | None) -> None:
        self.is_up = listed is not None
        self._known_at = {key: at for key, at in self._known_at.items() if at >= started}
        entries = {link.key: link for link in listed or () if link.key not in self._known_at}
        entries |= {key: self.entries[key] for key in self._known_at if key in self.entries}
        is_repeat = started - self._repeated_at > _REPEAT_SECONDS
        self._repeated_at = started if is_repeat else self._repeated_at
        self._changes |= dict.fromkeys(self.entries.keys() - entries.keys())
        self._changes |= {k: v for k, v in entries.items() if is_repeat or k not in self.entries}
        self.entries = entries


def listing_url(master: str) -> str:
    host, port = split_address(master)
    return f"http://{join_address(host, port + 1)}/get_all_keys"


def follow_pool(
    config: PoolConfig, names: ObjectNames, listings: queue.SimpleQueue[Listing]
) -> None:
    """Feed `listings` for as long as this process lives."""
    assert config.address is not None
    arguments = listing_url(config.address), json.dumps(asdict(names)), str(config.list_seconds)
    command = [sys.executable, "-P", "-m", "kv_transfer.pool.listing", *arguments]

    def follow() -> None:
        while True:
            with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as run:
                for line in run.stdout or ():
                    if line.endswith(b"\n"):
                        started, entries = json.loads(line)
                        listings.put((started, entries and [_link(*entry) for entry in entries]))
            time.sleep(1)

    threading.Thread(target=follow, name="baton-pool-listing", daemon=True).start()


def _link(num_tokens: int, key: str, parent: str) -> ChainLink:
    return ChainLink(num_tokens, bytes.fromhex(key), bytes.fromhex(parent))


def _info(entry: ChainLink) -> SnapshotInfo:
    return SnapshotInfo(key=entry.key, anchor=entry.parent, num_tokens=entry.num_tokens)

"""A member of the store that lends memory and an SSD: `python -m kv_transfer.pool.ssd_member`.

It is a process of its own, because after a purge it starts afresh. Mooncake would otherwise go on
believing in the deleted files and never write their names again, and a client with an SSD cannot
be closed: its threads go on reading the memory that was freed.
"""

import contextlib
import logging
import math
import os
import signal
import sys
import time
from typing import NoReturn

from pydantic import BaseModel

from cluster_api.config.pool import PoolConfig
from cluster_api.errors import UserError
from cluster_api.exits import end_with_parent, exit_now
from kv_transfer.pool.mooncake import connect, store_protocol
from kv_transfer.pool.names import purge_record
from kv_transfer.pool.objects import StoreError, read_time, record_time
from kv_transfer.pool.ssd import SsdFolder

_TICK_SECONDS = 0.1
_SCAN_SECONDS = 1.0
# A large folder takes a while to scan, and is scanned less often.
_MAX_BUSY_SHARE = 0.02


class MemberOrders(BaseModel):
    pool: PoolConfig
    link: tuple[str, str, str, str]
    """The master, this host, the protocol and the devices."""
    ready_descriptor: int | None = None
    """Closed once the memory is lent."""
    purged_at: dict[str, float] = {}
    """By fingerprint, the last purge that this member has heard of."""
    just_purged: list[str] = []
    """Fingerprints whose files all go: Mooncake was writing until the member started afresh."""

    def command(self) -> list[str]:
        return [sys.executable, "-P", "-m", "kv_transfer.pool.ssd_member", self.model_dump_json()]


class SsdMember:
    """Owns Mooncake's client and the folder, on the process's main thread."""

    def __init__(self, orders: MemberOrders) -> None:
        self._orders, self._purged_at = orders, dict(orders.purged_at)
        self._folder = folder = SsdFolder(orders.pool)
        folder.configure_mooncake()
        folder.scan()
        self._fingerprints = folder.fingerprints
        if self._fingerprints and not self._purged_at:  # there may have been one while it was away
            self._store = connect(*orders.link)
            self._hear_of_purges()
            self._store.close()
        folder.delete_purged(self._purged_at | dict.fromkeys(orders.just_purged, math.inf))
        self._store = connect(*orders.link, 0, str(folder.path))
        protocol = store_protocol(orders.link[2])
        lent = self._store.allocate_and_mount_segment(orders.pool.memory_bytes, protocol, "")
        if lent["ret"] != 0:
            raise UserError(f"Mooncake could not lend {orders.pool.memory_bytes >> 20} MiB")
        self._segments = lent["segment_ids"]
        for fingerprint, at in self._purged_at.items():  # the record may have been in its memory
            with contextlib.suppress(StoreError):
                if self._store.is_exist(purge_record(fingerprint)) == 0:
                    record_time(self._store, purge_record(fingerprint), at)
        self._distrusted_until = dict.fromkeys(folder.distrust_records, math.inf)
        self._renew_distrust()

    def run(self) -> NoReturn:
        folder, scan_at = self._folder, 0.0
        while True:
            if time.monotonic() >= scan_at:
                started = time.thread_time()
                folder.scan()
                self._fingerprints = folder.fingerprints
                self._renew_distrust()
                pause = max(_SCAN_SECONDS, (time.thread_time() - started) / _MAX_BUSY_SHARE)
                scan_at = time.monotonic() + pause
            if purged := self._hear_of_purges():
                folder.scan()
                if folder.delete_purged(self._purged_at):
                    self._start_afresh(purged)
            time.sleep(_TICK_SECONDS)

    def _hear_of_purges(self) -> list[str]:
        """The fingerprints that have been purged since the last call."""
        known = dict(self._purged_at)
        for fingerprint in self._fingerprints:
            name = purge_record(fingerprint)
            if self._store.is_exist(name) == 1 and (at := read_time(self._store, name)):
                self._purged_at[fingerprint] = max(at, known.get(fingerprint, at))
        return [name for name, at in self._purged_at.items() if at != known.get(name)]

    def _renew_distrust(self) -> None:
        """A record's file keeps its first time for good, and comes back after a restart.

        The worker may have been distrusted again since, so all that it wrote until now is refused.
        """
        for name in self._folder.distrust_records:
            until = read_time(self._store, name) if self._store.is_exist(name) == 1 else None
            with contextlib.suppress(StoreError):
                if until is None or until < self._distrusted_until.get(name, until):
                    record_time(self._store, name, until := max(until or 0, time.time()))
                self._distrusted_until[name] = until

    def _start_afresh(self, purged: list[str]) -> NoReturn:
        logging.info("deleted the purged entries from %s", self._folder.path)
        self._store.unmount_local_disk_segment(0)
        self._store.unmount_and_free_segment(self._segments, 0)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # Mooncake's sockets would outlast the exec
        changes = {"ready_descriptor": None, "purged_at": self._purged_at, "just_purged": purged}
        os.execv(sys.executable, self._orders.model_copy(update=changes).command())


if __name__ == "__main__":
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s store %(levelname)s %(message)s")
    given = MemberOrders.model_validate_json(sys.argv[1])
    try:
        member = SsdMember(given)
    except UserError as error:
        logging.error("%s", error)
        exit_now(1)
    if given.ready_descriptor is not None:
        os.write(given.ready_descriptor, b"\n")
        os.close(given.ready_descriptor)
    member.run()

"""Offering a parked snapshot to a peer, from the engine's cache or from the host tier."""

import time
from typing import NamedTuple

from kv_transfer.scheduler.cache import SnapshotCache
from kv_transfer.scheduler.host_tier import HostTier
from kv_transfer.scheduler.offers import OfferTracker, first_offered_row

# How long a peer's pull waits for room to reload its snapshot in.
_WAIT_SECONDS = 2.0


class _WaitingExport(NamedTuple):
    key: bytes
    num_held_rows: int
    deadline: float


class ParkedExports:
    """Owns the exports that wait for the host tier. For the engine's thread only.

    Each one that `start` accepts ends in an offer or a refusal, unless it is cancelled.
    """

    def __init__(self, cache: SnapshotCache, host: HostTier, offers: OfferTracker) -> None:
        self._cache, self._host, self._offers = cache, host, offers
        self._waiting: dict[str, _WaitingExport] = {}

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def start(self, lease_id: str, key: bytes, num_held_rows: int) -> bool:
        """False if there is no snapshot of that key."""
        now = time.monotonic()
        if snapshot := self._cache.get(key):
            self._cache.use(snapshot)
            length = snapshot.num_tokens
            rows = range(first_offered_row(num_held_rows, length), length)
            self._offers.offer(lease_id, key, length, rows, snapshot.blocks, now)
            return True
        if self._host.cache.get(key):
            self._waiting[lease_id] = _WaitingExport(key, num_held_rows, now + _WAIT_SECONDS)
            return True
        return False

    def cancel(self, lease_id: str) -> None:
        self._waiting.pop(lease_id, None)

    def tend(self, num_spare_blocks: int) -> None:
        for lease_id, (key, num_held_rows, deadline) in list(self._waiting.items()):
            saved, now = self._host.cache.get(key), time.monotonic()
            if self._cache.get(key):
                self.start(lease_id, key, num_held_rows)
            elif saved is None:
                self._offers.refuse(lease_id, "the snapshot was evicted")
            elif lent := self._host.lend(saved, may_repeat=now >= deadline):
                rows = range(first_offered_row(num_held_rows, saved.num_tokens), saved.num_tokens)
                self._offers.offer_from_host(lease_id, key, rows, lent, now)
            elif self._host.reload(saved, num_spare_blocks) or now < deadline:
                continue
            else:
                self._offers.refuse(lease_id, "no room to reload the snapshot")
            del self._waiting[lease_id]

"""Checked objects in a Mooncake Store. Each ends in a trailer: who wrote it, when, and a digest.

The digest covers the object's name, so that a sound object under the wrong name fails too.
"""

import ctypes
import mmap
import struct
import threading
import time
from collections.abc import Sequence
from enum import Enum
from hashlib import sha256
from typing import Any

from xxhash import xxh3_128

from kv_transfer.mooncake.native import import_mooncake
from kv_transfer.pool.names import purge_record

TRAILER_BYTES = 64
_TIME = struct.Struct("<d")
_ORIGIN = struct.Struct("<16sd24x")
# Distrust reaches this far ahead, for clocks that differ and for writes that were under way.
_DISTRUST_MARGIN_SECONDS = 2.0
# Mooncake's status codes.
_NO_SPACE, _TOO_LARGE, _NOT_READY, _NOT_FOUND, _LEASE_EXPIRED = -200, -600, -703, -704, -707
_OVERTAKEN = -601
# An object's file on SSD is gone, cannot be opened, or cannot be read. No byte was sent.
_BAD_FILE = -1100, -1101, -1102, -1200


class StoreOutcome(Enum):
    DONE = "done"
    FULL = "full"
    MISSING = "missing"
    REJECTED = "rejected"
    """Corrupt, unreadable, short, foreign or distrusted."""
    UNAVAILABLE = "unavailable"


class StoreError(Exception):
    """The store failed, and bytes may still arrive in the buffer."""


class StoreObjects:
    """Objects of one size lie back to back in `buffer`, each followed by room for its trailer.

    Threads may call it at once, each for its own part of the buffer.
    """

    def __init__(self, store: Any, buffer: mmap.mmap, max_fetches: int) -> None:
        self._store, self._bytes = store, memoryview(buffer)
        # Each fetch spins on a core, which Mooncake's threads need to move the bytes.
        self._fetches = threading.Semaphore(max_fetches)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
        if store.register_buffer(self._address, len(buffer)) != 0:
            raise StoreError("the staging buffer could not be registered")

    def exist(self, names: Sequence[str]) -> list[bool]:
        """Also marks them as just used, so that the store evicts them last."""
        return [status == 1 for status in _checked(self._store.batch_is_exist(names))]

    def put(self, names: Sequence[str], offset: int, size: int, writer: str) -> StoreOutcome:
        origin = _ORIGIN.pack(_writer_tag(writer), time.time())
        for name, slot in zip(names, self._slots(names, offset, size), strict=True):
            slot[size : size + _ORIGIN.size] = origin
            slot[size + _ORIGIN.size :] = _digest(name, slot[: size + _ORIGIN.size])
        statuses = self._store.batch_put_from(names, *self._extents(names, offset, size))
        return StoreOutcome.FULL if any(_checked(statuses, _NO_SPACE)) else StoreOutcome.DONE

    def get(self, names: Sequence[str], offset: int, size: int) -> StoreOutcome:
        with self._fetches:
            lengths = self._store.batch_get_into(names, *self._extents(names, offset, size))
        absent = (_NOT_READY, _NOT_FOUND, _LEASE_EXPIRED)
        _checked(lengths, _TOO_LARGE, *_BAD_FILE, *absent)
        earliest: dict[bytes, float] = {}
        slots = self._slots(names, offset, size)
        for name, slot, length in zip(names, slots, lengths, strict=True):
            if length in absent:
                return StoreOutcome.MISSING
            sealed, digest = slot[: size + _ORIGIN.size], slot[size + _ORIGIN.size :]
            if length != len(slot) or digest != _digest(name, sealed):
                return StoreOutcome.REJECTED
            tag, written_at = _ORIGIN.unpack(sealed[size:])
            earliest[tag] = min(written_at, earliest.get(tag, written_at))
        is_trusted = all(at > self._distrusted_until(tag) for tag, at in earliest.items())
        return StoreOutcome.DONE if is_trusted else StoreOutcome.REJECTED

    def remove(self, names: Sequence[str]) -> None:
        self._store.batch_remove(names, True)

    def purge(self, fingerprint: str) -> bool:
        """Mooncake leaves the files on SSD, so a record tells their members to delete them.

        False if the store has no memory for that record.
        """
        _checked([self._store.remove_by_regex(f"^baton/[0-9]+/{fingerprint}/.*", True)])
        return record_time(self._store, purge_record(fingerprint), time.time(), _NO_SPACE)

    def distrust(self, writer: str) -> None:
        """From now on, no reader accepts what `writer` has written so far."""
        until = time.time() + _DISTRUST_MARGIN_SECONDS
        record_time(self._store, _distrust_name(_writer_tag(writer)), until)

    def _distrusted_until(self, tag: bytes) -> float:
        if not self.exist([_distrust_name(tag)])[0]:
            return 0.0
        return read_time(self._store, _distrust_name(tag)) or float("inf")

    def _slots(self, names: Sequence[str], offset: int, size: int) -> list[memoryview]:
        stride = size + TRAILER_BYTES
        return [self._bytes[offset + i * stride :][:stride] for i in range(len(names))]

    def _extents(self, names: Sequence[str], offset: int, size: int) -> tuple[list[int], list[int]]:
        stride = size + TRAILER_BYTES
        assert offset + len(names) * stride <= len(self._bytes)
        first = self._address + offset
        return [first + i * stride for i in range(len(names))], [stride] * len(names)


def record_time(store: Any, name: str, at: float, *tolerated: int) -> bool:
    pinned = import_mooncake("store").ReplicateConfig()
    pinned.with_hard_pin = True
    status = store.upsert(name, _TIME.pack(at), pinned)
    if status == _NO_SPACE:  # also Mooncake's answer as it drops a record that was only on SSD
        status = store.upsert(name, _TIME.pack(at), pinned)
    # Every worker is told at once, and another's write serves as well as this one.
    _checked([status], _OVERTAKEN, *tolerated)
    return status not in tolerated


def read_time(store: Any, name: str) -> float | None:
    value = store.get(name)
    return float(_TIME.unpack(value)[0]) if len(value) == _TIME.size else None


def _checked(statuses: list[int], *expected: int) -> list[int]:
    if failure := next((s for s in statuses if s < 0 and s not in expected), None):
        raise StoreError(f"Mooncake's status {failure}")
    return statuses


def _digest(name: str, data: memoryview) -> bytes:
    digest = xxh3_128(name.encode())
    digest.update(data)
    return digest.digest()


def _writer_tag(writer: str) -> bytes:
    return sha256(writer.encode()).digest()[:16]


def _distrust_name(tag: bytes) -> str:
    return f"baton/distrusted/{tag.hex()}"

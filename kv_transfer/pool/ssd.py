"""A member's folder on SSD: Mooncake's settings for it, and the files that Mooncake leaves behind.

Each object is a pair of files, `ID.bucket` with its bytes and `ID.meta` with its name. (A pair from
format 1 has many objects.) Mooncake offers them all again when the member starts, and deletes a
pair only to make room.
"""

import contextlib
import logging
import os
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

from cluster_api.config.pool import PoolConfig
from cluster_api.errors import UserError

logger = logging.getLogger(__name__)

_FINGERPRINT = re.compile(rb"baton/\d+/([^/]+)/")
_DISTRUST_RECORD = re.compile(rb"baton/distrusted/[0-9a-f]{32}")
# An object that was on its way to the disk during a purge arrives within this time.
_PURGE_MARGIN_SECONDS = 0.25
_UNFINISHED_SECONDS = 2.0


class _FilePair(NamedTuple):
    written_at: float
    fingerprints: frozenset[str]
    distrust_records: frozenset[str]


class SsdFolder:
    """Owns the record of which fingerprints each pair of files holds. For one thread."""

    def __init__(self, config: PoolConfig) -> None:
        assert config.ssd_path is not None
        self.path = config.ssd_path.expanduser().resolve()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"pool.ssd_path: cannot make {self.path}: {error.strerror}") from None
        self._config, self._buckets = config, dict[str, _FilePair]()
        self._is_failing = False

    @property
    def fingerprints(self) -> set[str]:
        return {name for bucket in self._buckets.values() for name in bucket.fingerprints}

    @property
    def distrust_records(self) -> set[str]:
        return {name for bucket in self._buckets.values() for name in bucket.distrust_records}

    def configure_mooncake(self) -> None:
        limit = self._config.ssd_bytes
        for name, value in {
            "TOTAL_SIZE_LIMIT_BYTES": limit,
            "BUCKET_MAX_TOTAL_SIZE": limit,
            "BUCKET_EVICTION_POLICY": "lru",
            # Only a full bucket is written, so with more keys the newest would never be.
            "BUCKET_KEYS_LIMIT": 1,
            "BUCKET_SIZE_LIMIT_BYTES": limit,
            "LOCAL_BUFFER_SIZE_BYTES": 16 * max(self._config.window_bytes, 16 << 20),
            "HEARTBEAT_INTERVAL_SECONDS": 1,
        }.items():
            os.environ.setdefault(f"MOONCAKE_OFFLOAD_{name}", str(value))

    def scan(self) -> None:
        """Learn of new pairs, and delete what failed writes have left, which no limit counts."""
        try:
            files = set(os.listdir(self.path))
        except OSError as error:
            self._warn(error.strerror or "")
            return
        whole = {name.removesuffix(".meta") for name in files if name.endswith(".meta")}
        self._buckets = {stem: self._buckets[stem] for stem in whole & self._buckets.keys()}
        for stem in filter(str.isdecimal, whole - self._buckets.keys()):
            with contextlib.suppress(OSError):
                meta = self.path / f"{stem}.meta"
                if names := meta.read_bytes():
                    found = _find(_FINGERPRINT, names), _find(_DISTRUST_RECORD, names)
                    self._buckets[stem] = _FilePair(meta.stat().st_mtime, *found)
                else:
                    whole.remove(stem)
        with_data = {name.removesuffix(".bucket") for name in files if name.endswith(".bucket")}
        for stem in filter(str.isdecimal, with_data - whole):
            with contextlib.suppress(OSError):
                data = self.path / f"{stem}.bucket"
                if time.time() - data.stat().st_mtime > _UNFINISHED_SECONDS:
                    data.unlink()
                    data.with_suffix(".meta").unlink(missing_ok=True)
                    self._warn("a write did not finish")

    def delete_purged(self, purged_at: Mapping[str, float]) -> bool:
        """Given the time of each fingerprint's last purge. True if any file was deleted."""
        purged = [
            stem
            for stem, (written_at, fingerprints, _) in self._buckets.items()
            if any(written_at < purged_at.get(f, 0) + _PURGE_MARGIN_SECONDS for f in fingerprints)
        ]
        has_deleted = False
        for stem in purged:
            try:
                for suffix in ("meta", "bucket"):
                    (self.path / f"{stem}.{suffix}").unlink(missing_ok=True)
            except OSError as error:
                self._warn(f"purged files cannot be deleted: {error.strerror}")
                continue
            del self._buckets[stem]
            has_deleted = True
        return has_deleted

    def _warn(self, cause: str) -> None:
        if not self._is_failing:
            logger.warning(
                "pool.ssd_path %s is failing (%s); the pool goes on in memory", self.path, cause
            )
        self._is_failing = True


def _find(pattern: re.Pattern[bytes], names: bytes) -> frozenset[str]:
    return frozenset(name.decode(errors="replace") for name in pattern.findall(names))

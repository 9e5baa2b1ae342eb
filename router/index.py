"""Where each prompt can be resumed, as the workers last reported."""

from collections.abc import Iterable
from typing import NamedTuple

from cluster_api.keys import PrefixKeys
from cluster_api.proto.worker_pb2 import SnapshotInfo

POOL_PREFIX = "pool:"
"""With a group's name after it, the holder of what that group's workers wrote to the pool."""


class Resumable(NamedTuple):
    num_tokens: int
    key: bytes


class SnapshotIndex:
    def __init__(self) -> None:
        self._by_anchor: dict[bytes, dict[tuple[str, bytes], int]] = {}
        self._anchors: dict[str, dict[bytes, bytes]] = {}

    def update(self, holder: str, evicted: Iterable[bytes], stored: Iterable[SnapshotInfo]) -> None:
        anchors = self._anchors.setdefault(holder, {})
        for key in evicted:
            if (anchor := anchors.pop(key, None)) is not None:
                del self._by_anchor[anchor][holder, key]
                if not self._by_anchor[anchor]:
                    del self._by_anchor[anchor]
        for info in stored:
            anchors[info.key] = info.anchor
            self._by_anchor.setdefault(info.anchor, {})[holder, info.key] = info.num_tokens

    def forget(self, holder: str) -> None:
        self.update(holder, list(self._anchors.get(holder, ())), ())
        del self._anchors[holder]

    def lookup(self, keys: PrefixKeys) -> dict[str, Resumable]:
        """Each holder's longest snapshot that leaves at least one token to compute."""
        found: dict[str, Resumable] = {}
        for anchor in reversed(keys.chain):
            for (holder, key), length in self._by_anchor.get(anchor, {}).items():
                is_longer = holder not in found or length > found[holder].num_tokens
                if is_longer and length < len(keys) and key == keys.at(length):
                    found[holder] = Resumable(length, key)
        return found

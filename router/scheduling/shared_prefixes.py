"""Prefixes that are being computed now, and the requests that wait to resume from them."""

from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import NamedTuple

from cluster_api.keys import CHUNK_TOKENS
from router.scheduling.ticket import QueueEntry


@dataclass(eq=False)
class Leader:
    """A request whose prefill is running."""

    entry: QueueEntry
    worker_id: str
    chunks: list[bytes]
    cuts: set[int]
    """Where its worker has been told to keep a state."""
    num_passed_tokens: int
    """It is known to be too late to keep a state here or before."""
    awaited: dict[bytes, int] = field(default_factory=dict)


class SharedPrefix(NamedTuple):
    """The point at which a follower can resume from a leader's prefill."""

    leader: Leader
    num_tokens: int
    key: bytes


class SharedPrefills:
    """Owns the running prefills (leaders) and the requests that wait for them (followers).

    Called only by the `Dispatcher`. A follower waits for one key, and no longer than its leader
    runs. The methods that end a wait return the requests that should be placed again.
    """

    def __init__(self) -> None:
        self._by_chunk: dict[bytes, Leader] = {}
        self._leaders: dict[QueueEntry, Leader] = {}
        self._waiting: dict[bytes, tuple[Leader, dict[QueueEntry, None]]] = {}
        self._awaits: dict[QueueEntry, bytes] = {}

    def lead(self, entry: QueueEntry, worker_id: str, num_cached_tokens: int) -> None:
        last = len(entry.keys) - 1
        chunks = entry.keys.chain[num_cached_tokens // CHUNK_TOKENS + 1 : last // CHUNK_TOKENS + 1]
        cuts = {cut for cut in (*entry.ticket.request.checkpoints, last) if cut <= last}
        leader = self._leaders[entry] = Leader(entry, worker_id, chunks, cuts, num_cached_tokens)
        self._by_chunk.update(dict.fromkeys(chunks, leader))

    def find(self, entry: QueueEntry, num_resumable_tokens: int) -> SharedPrefix | None:
        """The furthest point past its resumable length that a running prefill will reach."""
        keys, last = entry.keys, len(entry.keys) - 1
        first = num_resumable_tokens // CHUNK_TOKENS + 1
        ahead = islice(keys.chain, first, last // CHUNK_TOKENS + 1)
        shared = list(takewhile(self._by_chunk.__contains__, ahead))
        if not shared:
            return None
        leader, edge = self._by_chunk[shared[-1]], (first + len(shared) - 1) * CHUNK_TOKENS
        near = (cut for cut in leader.cuts if edge - CHUNK_TOKENS < cut <= last)
        point = max((c for c in near if leader.entry.keys.at(c) == keys.at(c)), default=edge)
        is_worth_a_state = point in leader.cuts or point >= num_resumable_tokens + CHUNK_TOKENS
        if is_worth_a_state and point > max(leader.num_passed_tokens, num_resumable_tokens):
            return SharedPrefix(leader, point, keys.at(point))
        return None

    def follow(self, entry: QueueEntry, shared: SharedPrefix) -> None:
        leader, followers = self._waiting.setdefault(shared.key, (shared.leader, {}))
        leader.awaited[shared.key] = shared.num_tokens
        followers[entry], self._awaits[entry] = None, shared.key

    def settle(self, key: bytes) -> list[QueueEntry]:
        """The state has been kept, or will not be."""
        if key not in self._waiting:
            return []
        leader, followers = self._waiting.pop(key)
        leader.num_passed_tokens = max(leader.num_passed_tokens, leader.awaited.pop(key))
        for follower in followers:
            del self._awaits[follower]
        return list(followers)

    def remove(self, entry: QueueEntry) -> list[QueueEntry]:
        """It neither waits nor computes any more."""
        if (key := self._awaits.pop(entry, None)) is not None:
            del self._waiting[key][1][entry]
        if (leader := self._leaders.pop(entry, None)) is None:
            return []
        for chunk in leader.chunks:
            if self._by_chunk.get(chunk) is leader:
                del self._by_chunk[chunk]
        return [follower for key in list(leader.awaited) for follower in self.settle(key)]

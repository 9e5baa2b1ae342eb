"""The snapshots in one simulated cache, a worker's or the pool's. They share pages of rows."""

from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import islice

from baton.simulation.keys import SpanKeys, node_of
from cluster_api.keys import CHUNK_TOKENS
from cluster_api.proto.worker_pb2 import SnapshotInfo

Pages = list[bytes]

# A page's size only sets how coarsely memory is counted; smaller ones would be slow to simulate.
_MIN_PAGE_TOKENS = 256


class _Holdings:
    """Pages, each counted once however many hold it, and one state for each holder."""

    def __init__(self, page_bytes: int, state_bytes: int) -> None:
        self._page_bytes, self._state_bytes = page_bytes, state_bytes
        self.pages: Counter[bytes] = Counter()
        self._num_states = 0

    @property
    def num_bytes(self) -> int:
        return len(self.pages) * self._page_bytes + self._num_states * self._state_bytes

    def count_missing(self, pages: Pages) -> int:
        """The bytes that one more holder of these would add."""
        num_pages = len(pages) - sum(map(self.pages.__contains__, pages))
        return num_pages * self._page_bytes + self._state_bytes

    def add(self, pages: Pages) -> None:
        self.pages.update(pages)
        self._num_states += 1

    def remove(self, pages: Pages) -> None:
        counts = self.pages
        for page in pages:
            if (count := counts.pop(page)) > 1:
                counts[page] = count - 1
        self._num_states -= 1


class Store:
    """Like a worker, it evicts the states that a session has moved past, then the oldest."""

    def __init__(self, capacity_bytes: int, row_bytes: int, state_bytes: int, block: int) -> None:
        self.capacity_bytes = capacity_bytes
        self._page_chunks = max(block, _MIN_PAGE_TOKENS) // CHUNK_TOKENS
        page_bytes = self._page_chunks * CHUNK_TOKENS * row_bytes
        self.running, self._all = (_Holdings(page_bytes, state_bytes) for _ in range(2))
        self._parked: Counter[bytes] = Counter()
        self._snapshots: OrderedDict[bytes, tuple[int, Pages, bool]] = OrderedDict()
        self._lengths: dict[int, set[int]] = {}
        self._stored: dict[bytes, SnapshotInfo] = {}
        self._evicted: list[bytes] = []

    def __contains__(self, key: bytes) -> bool:
        return key in self._snapshots

    @property
    def num_bytes(self) -> int:
        return self._all.num_bytes

    def pages(self, keys: SpanKeys, num_tokens: int) -> Pages:
        size = self._page_chunks
        return [
            *keys.chain[size : (num_tokens - 1) // CHUNK_TOKENS + 1 : size],
            keys.at(num_tokens),
        ]

    def count_resumable(self, keys: SpanKeys, max_tokens: int) -> int:
        return next(self._matches(keys, max_tokens), 0)

    def count_rows(self, keys: SpanKeys, max_tokens: int) -> int:
        pages = self.pages(keys, max_tokens)[:-1]
        num_pages = bisect_left(pages, True, key=lambda page: page not in self._parked)
        num_rows = num_pages * self._page_chunks * CHUNK_TOKENS
        return max(num_rows, self.count_resumable(keys, max_tokens))

    def reserve(self, pages: Pages) -> None:
        """For a running request, which must fit beside the others that run."""
        self.running.add(pages)
        self._all.add(pages)

    def release(self, pages: Pages) -> None:
        self.running.remove(pages)
        self._all.remove(pages)

    def resume(self, keys: SpanKeys, num_tokens: int) -> None:
        """A request starts here: this state is fresh, and its session's earlier ones go first."""
        for length in islice(self._matches(keys, num_tokens), 4):
            key = keys.at(length)
            if length == num_tokens or not self._snapshots[key][2]:
                self._snapshots.move_to_end(key, last=length == num_tokens)

    def park(self, keys: SpanKeys, num_tokens: int, is_checkpoint: bool = False) -> None:
        key = keys.at(num_tokens)
        if key in self._snapshots or not num_tokens:
            return
        pages, anchor = self.pages(keys, num_tokens), keys.chain[num_tokens // CHUNK_TOKENS]
        self._snapshots[key] = num_tokens, pages, is_checkpoint
        self._lengths.setdefault(node_of(key), set()).add(num_tokens)
        self._stored[key] = SnapshotInfo(key=key, anchor=anchor, num_tokens=num_tokens)
        self._all.add(pages)
        self._parked.update(pages)
        self.trim()

    def trim(self) -> None:
        while self._snapshots and self._all.num_bytes > self.capacity_bytes:
            key, (num_tokens, pages, _) = self._snapshots.popitem(last=False)
            self._lengths[node_of(key)].remove(num_tokens)
            self._all.remove(pages)
            for page in pages:
                if (count := self._parked.pop(page)) > 1:
                    self._parked[page] = count - 1
            self._stored.pop(key, None)
            self._evicted.append(key)

    def take_changes(self) -> tuple[list[bytes], list[SnapshotInfo]]:
        changes = self._evicted, list(self._stored.values())
        self._evicted, self._stored = [], {}
        return changes

    def _matches(self, keys: SpanKeys, max_tokens: int) -> Iterator[int]:
        """The lengths of the snapshots that are prefixes, longest first."""
        for node, end in keys.backwards():
            if lengths := self._lengths.get(node):
                limit = min(end, max_tokens)
                yield from sorted((each for each in lengths if each <= limit), reverse=True)

"""The prompts that this router saw lately, and the points at which they part."""

from bisect import bisect_left
from itertools import compress, islice, repeat
from typing import NamedTuple

from cluster_api.keys import CHUNK_TOKENS, PrefixKeys

_GENERATION_CHUNKS = 1 << 17
_NUM_TABLES, _RUN_CHUNKS, _NUM_FREED_TABLES = 256, 64, 4
_MAX_BRANCHES = 1 << 14
_MAX_CHECKPOINTS = 3


class PrefixMatch(NamedTuple):
    num_tokens: int = 0
    """How much of a prompt, in whole chunks, an earlier one had too."""
    key: bytes = b""
    """The snapshot at the end of that earlier prompt. Whoever holds it has these tokens' rows."""


class _Generation:
    """Chunk keys, each with the end of the last prompt that had it.

    One table would stall the router for milliseconds whenever it grew or was freed. So each run of
    chunks goes to one of many small tables, chosen by the run's first key.
    """

    def __init__(self) -> None:
        self.tables: list[dict[bytes, bytes]] = [{} for _ in range(_NUM_TABLES)]
        self.num_chunks = 0

    def add(self, chain: list[bytes], end_key: bytes) -> None:
        for start in range(0, len(chain), _RUN_CHUNKS):
            table = self.tables[hash(chain[start]) % _NUM_TABLES]
            num_before = len(table)
            table.update(zip(chain[start : start + _RUN_CHUNKS], repeat(end_key)))
            self.num_chunks += len(table) - num_before

    def get(self, chain: list[bytes], chunk: int) -> bytes:
        first = chain[chunk - chunk % _RUN_CHUNKS]
        return self.tables[hash(first) % _NUM_TABLES].get(chain[chunk], b"")


class PromptHistory:
    """Owns the chunk keys of recent prompts, and the branch points found among them.

    Called only by the `ClusterState`. It remembers at least the last 8 million distinct tokens, and
    at most twice that.
    """

    def __init__(self) -> None:
        self._new, self._old = _Generation(), _Generation()
        self._to_free: list[dict[bytes, bytes]] = []
        self._branches: dict[bytes, None] = {}

    def record(self, keys: PrefixKeys, num_resumable_tokens: int) -> PrefixMatch:
        """A prefix that comes for the second time, with no state at its end, becomes a branch."""
        chain, end_key = keys.chain[: (len(keys) - 1) // CHUNK_TOKENS + 1], keys.at(len(keys) - 1)

        def find(chunk: int) -> bytes:
            return self._new.get(chain, chunk) or self._old.get(chain, chunk)

        # Each generation holds whole chains, so the known chunks of any prompt come first.
        chunk = bisect_left(range(len(chain)), True, 1, key=lambda chunk: not find(chunk)) - 1
        seen = PrefixMatch(chunk * CHUNK_TOKENS, find(chunk))
        if seen.num_tokens >= num_resumable_tokens + CHUNK_TOKENS and seen.key != end_key:
            self._branches[chain[chunk]] = None
            if len(self._branches) > _MAX_BRANCHES:
                self._branches = dict.fromkeys(islice(self._branches, _MAX_BRANCHES // 2, None))
        if self._new.num_chunks > _GENERATION_CHUNKS:
            self._new, self._old, self._to_free = _Generation(), self._new, self._old.tables
        del self._to_free[-_NUM_FREED_TABLES:]
        self._new.add(chain, end_key)
        return seen

    def branches(self, keys: PrefixKeys, num_cached_tokens: int) -> list[int]:
        """Where a worker that computes the rest of this prompt should keep a state."""
        first, end = num_cached_tokens // CHUNK_TOKENS + 1, (len(keys) - 1) // CHUNK_TOKENS + 1
        is_branch = map(self._branches.__contains__, keys.chain[first:end])
        found = list(compress(range(first * CHUNK_TOKENS, len(keys), CHUNK_TOKENS), is_branch))
        return found[-_MAX_CHECKPOINTS:]

"""The prompts that this router saw lately, and the points at which they part."""

from bisect import bisect_left
from itertools import islice, repeat
from typing import NamedTuple

from cluster_api.keys import CHUNK_TOKENS, PrefixKeys

_GENERATION_CHUNKS = 1 << 17
_MAX_BRANCHES = 1 << 14
_MAX_CHECKPOINTS = 3


class Seen(NamedTuple):
    num_tokens: int = 0
    """How much of a prompt, in whole chunks, an earlier one had too."""
    key: bytes = b""
    """The snapshot at the end of that earlier prompt. Whoever holds it has these tokens' rows."""


class PromptHistory:
    """Remembers at least the last 8 million distinct tokens, and at most twice that."""

    def __init__(self) -> None:
        self._new: dict[bytes, bytes] = {}
        self._old: dict[bytes, bytes] = {}
        self._branches: dict[bytes, None] = {}

    def record(self, keys: PrefixKeys, num_resumable_tokens: int) -> Seen:
        """A prefix that comes for the second time, with no state at its end, becomes a branch."""
        chain, end_key = keys.chain[: (len(keys) - 1) // CHUNK_TOKENS + 1], keys.at(len(keys) - 1)
        # Each generation holds whole chains, so the known chunks of any prompt come first.
        chunk = bisect_left(chain, True, 1, key=self._is_unknown) - 1
        key = self._new.get(chain[chunk]) or self._old.get(chain[chunk], b"")
        seen = Seen(chunk * CHUNK_TOKENS, key)
        if seen.num_tokens >= num_resumable_tokens + CHUNK_TOKENS and key != end_key:
            self._branches[chain[chunk]] = None
            if len(self._branches) > _MAX_BRANCHES:
                self._branches = dict.fromkeys(islice(self._branches, _MAX_BRANCHES // 2, None))
        if len(self._new) > _GENERATION_CHUNKS:
            self._new, self._old = {}, self._new
        self._new.update(zip(chain, repeat(end_key)))
        return seen

    def branches(self, keys: PrefixKeys, num_cached_tokens: int) -> list[int]:
        """Where a worker that computes the rest of this prompt should keep a state."""
        chunks = range(num_cached_tokens // CHUNK_TOKENS + 1, (len(keys) - 1) // CHUNK_TOKENS + 1)
        found = [chunk * CHUNK_TOKENS for chunk in chunks if keys.chain[chunk] in self._branches]
        return found[-_MAX_CHECKPOINTS:]

    def _is_unknown(self, key: bytes) -> bool:
        return key not in self._new and key not in self._old

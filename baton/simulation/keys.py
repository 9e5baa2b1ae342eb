"""Prefix keys for prompts that have spans and no tokens, so that nothing needs hashing."""

import struct
from bisect import bisect_left
from collections.abc import Iterable
from copy import copy

from baton.bench.workload import TextSpan
from cluster_api.keys import CHUNK_TOKENS, PrefixKeys

_KEY = struct.Struct("<II")


class SpanKeys(PrefixKeys):
    """A key is a node, which stands for one text after one prefix, and a length."""

    def __init__(self, root: int) -> None:
        self.chain = [_KEY.pack(root, 0)]
        self.nodes, self.ends = [root], [0]

    def __len__(self) -> int:
        return self.ends[-1]

    def at(self, num_tokens: int) -> bytes:
        return _KEY.pack(self.nodes[bisect_left(self.ends, num_tokens)], num_tokens)


LiveKeys = dict[str, tuple[SpanKeys, SpanKeys]]
"""By the id of a request that has not ended: its prompt's keys, and those with its answer."""


class KeyMaker:
    """Owns one simulation's nodes. The same spans under one salt always get the same keys."""

    def __init__(self) -> None:
        self._nodes: dict[object, int] = {}
        self._chunks: dict[int, list[bytes]] = {}

    def make(self, salt: str, spans: Iterable[TextSpan]) -> SpanKeys:
        return self.extend(SpanKeys(self._nodes.setdefault(salt, len(self._nodes))), spans)

    def extend(self, start: SpanKeys, spans: Iterable[TextSpan]) -> SpanKeys:
        keys = copy(start)
        keys.chain, keys.nodes, keys.ends = list(start.chain), list(start.nodes), list(start.ends)
        for span in spans:
            name = keys.nodes[-1], keys.ends[-1], span.text_id
            node = self._nodes.setdefault(name, len(self._nodes))
            end, chunks = keys.ends[-1] + span.num_tokens, self._chunks.setdefault(node, [])
            first, last = len(keys.chain), end // CHUNK_TOKENS
            for chunk in range(first + len(chunks), last + 1):
                chunks.append(_KEY.pack(node, chunk * CHUNK_TOKENS))
            keys.chain += chunks[: last + 1 - first]
            keys.nodes.append(node)
            keys.ends.append(end)
        return keys

"""Prefix keys: the name of the first `n` tokens of a prompt, for any `n`.

    tokens   |----- 64 -----|----- 64 -----|-- 20 --|
    chain[0]            chain[1]       chain[2]     at(148), whose anchor is chain[2]

A key decides whose state a request resumes from, so the hash is cryptographic. Keys say nothing of
the model: workers of different weights or layouts never exchange them.
"""

import struct
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from cluster_api.proto.generation_pb2 import GenerateRequest

CHUNK_TOKENS = 64
KEY_BYTES = 16
_TOKEN_BYTES = 4
_CHUNK = struct.Struct(f"{CHUNK_TOKENS * _TOKEN_BYTES}s")
# Starting a hash costs more than feeding it a chunk, so one hash runs through several.
_SEGMENT_CHUNKS = 15
_SEGMENT_TOKENS = _SEGMENT_CHUNKS * CHUNK_TOKENS
_MAX_KNOWN_SEGMENTS = 1 << 14

KnownSegments = OrderedDict[bytes, list[bytes]]
"""Recent segments' keys, by their last. One hash then stands for fifteen."""


def pack_tokens(tokens: Sequence[int] | NDArray[np.integer]) -> bytes:
    return np.asarray(tokens, dtype="<u4").tobytes()


def unpack_tokens(packed: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(packed, dtype="<u4")


def floor_to_chunk(num_tokens: int) -> int:
    return num_tokens - num_tokens % CHUNK_TOKENS


class PrefixKeys:
    """The keys of one growing token sequence."""

    def __init__(
        self,
        packed: bytes,
        salt: str = "",
        media: Iterable[tuple[int, str]] = (),
        known: KnownSegments | None = None,
    ) -> None:
        """`media` holds each image's first position and the digest of its content."""
        self._packed = b""
        self._media: dict[int, list[tuple[int, bytes]]] = {}
        for offset, digest in sorted(media):
            mark = struct.pack("<I", offset) + blake3(digest.encode()).digest()
            self._media.setdefault(offset // _SEGMENT_TOKENS, []).append((offset, mark))
        self.chain = [blake3(b"baton prefix 2\0" + salt.encode()).digest(KEY_BYTES)]
        """`chain[i]` is the key of the first `i` chunks."""
        if known is None:
            self.extend(packed)
        else:
            self._begin_with(known, packed)

    @classmethod
    def of_request(
        cls, request: GenerateRequest, known: KnownSegments | None = None
    ) -> "PrefixKeys":
        """Over the packed prompt and the tokens produced so far."""
        packed = request.packed_token_ids + pack_tokens(request.output_token_ids)
        media = ((each.offset, each.digest) for each in request.media)
        return cls(packed, request.cache_salt, media, known)

    def __len__(self) -> int:
        return len(self._packed) // _TOKEN_BYTES

    def extend(self, packed: bytes) -> None:
        self._packed += packed
        data, chain, num_chunks = self._packed, self.chain, len(self) // CHUNK_TOKENS
        while (done := len(chain) - 1) < num_chunks:
            segment, rest = divmod(done, _SEGMENT_CHUNKS)
            if rest or segment in self._media:
                chain.append(self._hash((done + 1) * CHUNK_TOKENS))
                continue
            # The same keys as `_hash` gives, from one pass. This is most of a placement's time.
            end = min(done + _SEGMENT_CHUNKS, num_chunks)
            chunks = _CHUNK.iter_unpack(data[done * _CHUNK.size : end * _CHUNK.size])
            update = blake3(chain[-1]).update
            chain += [update(chunk).digest(KEY_BYTES) for (chunk,) in chunks]

    def at(self, num_tokens: int) -> bytes:
        if not 0 <= num_tokens <= len(self):
            raise IndexError(f"no key for {num_tokens} of {len(self)} tokens")
        chunk, rest = divmod(num_tokens, CHUNK_TOKENS)
        return self._hash(num_tokens) if rest else self.chain[chunk]

    def _begin_with(self, known: KnownSegments, packed: bytes) -> None:
        self._packed, chain = packed, self.chain
        for end in range(_SEGMENT_TOKENS, len(self) + 1, _SEGMENT_TOKENS):
            if (last := self._hash(end)) not in known:
                break
            known.move_to_end(last)
            chain += known[last]
        first_new = len(chain)
        self.extend(b"")
        for end in range(first_new + _SEGMENT_CHUNKS, len(chain) + 1, _SEGMENT_CHUNKS):
            known[chain[end - 1]] = chain[end - _SEGMENT_CHUNKS : end]
        while len(known) > _MAX_KNOWN_SEGMENTS:
            known.popitem(last=False)

    def _hash(self, num_tokens: int) -> bytes:
        """Of the key at the segment's start, and the tokens since."""
        segment = (num_tokens - 1) // _SEGMENT_TOKENS
        tokens = self._packed[segment * _SEGMENT_TOKENS * _TOKEN_BYTES : num_tokens * _TOKEN_BYTES]
        data = self.chain[segment * _SEGMENT_CHUNKS] + tokens
        if marks := b"".join(mark for at, mark in self._media.get(segment, ()) if at < num_tokens):
            # As the hash's key, so that no run of tokens can pass for an image's mark.
            return blake3(data, key=blake3(marks).digest()).digest(KEY_BYTES)
        return blake3(data).digest(KEY_BYTES)


def count_shared_tokens(first: Sequence[bytes], second: Sequence[bytes]) -> int:
    """The tokens, in whole chunks, on which two chains agree."""
    low, high = 0, min(len(first), len(second)) - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[middle] == second[middle] else (low, middle - 1)
    return low * CHUNK_TOKENS

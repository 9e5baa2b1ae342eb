"""Prefix keys: the name of the first `n` tokens of a prompt, for any `n`.

    tokens   |----- 64 -----|----- 64 -----|-- 20 --|
    chain[0]            chain[1]       chain[2]     at(148), whose anchor is chain[2]

A key decides whose state a request resumes from, so the hash is cryptographic. Keys say nothing of
the model: workers of different weights or layouts never exchange them.
"""

import struct
from collections.abc import Iterable, Sequence
from hashlib import sha256

import numpy as np
from numpy.typing import NDArray

from cluster_api.proto.generation_pb2 import GenerateRequest

CHUNK_TOKENS = 64
KEY_BYTES = 16
_TOKEN_BYTES = 4


def pack_tokens(tokens: Sequence[int] | NDArray[np.integer]) -> bytes:
    return np.asarray(tokens, dtype="<u4").tobytes()


def unpack_tokens(packed: bytes) -> NDArray[np.uint32]:
    return np.frombuffer(packed, dtype="<u4")


def floor_to_chunk(num_tokens: int) -> int:
    return num_tokens - num_tokens % CHUNK_TOKENS


class PrefixKeys:
    """The keys of one growing token sequence."""

    def __init__(self, packed: bytes, salt: str = "", media: Iterable[tuple[int, str]] = ()):
        """`media` holds each image's first position and the digest of its content."""
        self._packed = b""
        self._media: dict[int, list[tuple[int, bytes]]] = {}
        for offset, digest in sorted(media):
            mark = struct.pack("<I", offset) + sha256(digest.encode()).digest()
            self._media.setdefault(offset // CHUNK_TOKENS, []).append((offset, mark))
        self.chain = [sha256(b"baton prefix 1\0" + salt.encode()).digest()[:KEY_BYTES]]
        """`chain[i]` is the key of the first `i` chunks."""
        self.extend(packed)

    @classmethod
    def of_request(cls, request: GenerateRequest) -> "PrefixKeys":
        """Over the packed prompt and the tokens produced so far."""
        packed = request.packed_token_ids + pack_tokens(request.output_token_ids)
        return cls(packed, request.cache_salt, ((m.offset, m.digest) for m in request.media))

    def __len__(self) -> int:
        return len(self._packed) // _TOKEN_BYTES

    def extend(self, packed: bytes) -> None:
        self._packed += packed
        chunks, key = range(len(self.chain) - 1, len(self) // CHUNK_TOKENS), self.chain[-1]
        data, size, count = self._packed, CHUNK_TOKENS * _TOKEN_BYTES, bytes([CHUNK_TOKENS])
        for chunk in chunks:
            if chunk in self._media:
                key = self._step(chunk, CHUNK_TOKENS)
            else:  # `_step` again, without the calls: this loop is most of a placement's time
                start = chunk * size
                key = sha256(key + count + data[start : start + size]).digest()[:KEY_BYTES]
            self.chain.append(key)

    def at(self, num_tokens: int) -> bytes:
        if not 0 <= num_tokens <= len(self):
            raise IndexError(f"no key for {num_tokens} of {len(self)} tokens")
        chunk, rest = divmod(num_tokens, CHUNK_TOKENS)
        return self._step(chunk, rest) if rest else self.chain[chunk]

    def _step(self, chunk: int, count: int) -> bytes:
        start = chunk * CHUNK_TOKENS
        tokens = self._packed[start * _TOKEN_BYTES : (start + count) * _TOKEN_BYTES]
        # The count comes first, so that no run of tokens can pass for an image's mark.
        data = b"%b%c%b" % (self.chain[chunk], count, tokens)
        if chunk in self._media:
            data += b"".join(mark for at, mark in self._media[chunk] if at < start + count)
        return sha256(data).digest()[:KEY_BYTES]


def count_shared_tokens(first: Sequence[bytes], second: Sequence[bytes]) -> int:
    """The tokens, in whole chunks, on which two chains agree."""
    low, high = 0, min(len(first), len(second)) - 1
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[middle] == second[middle] else (low, middle - 1)
    return low * CHUNK_TOKENS

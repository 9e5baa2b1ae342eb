"""Recording live traffic for `baton bench`, `simulate` and `plan`: never text, nor token ids."""

import logging
import os
import queue
import secrets
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from blake3 import blake3
from cachetools import LRUCache

from cluster_api.config import Config
from cluster_api.errors import UserError
from cluster_api.keys import pack_tokens
from cluster_api.proto.generation_pb2 import GenerateRequest
from cluster_api.trace_format import RecordedRequest

logger = logging.getLogger(__name__)

_FIRST_BLOCK_TOKENS, _BLOCK_TOKENS, _SEGMENT_TOKENS = 4, 16, 1024
_TOKEN_BYTES = 4
_ID_BYTES = 6  # exact in any JSON reader
_MAX_KNOWN_SEGMENTS = 1 << 16
_MAX_WAITING = 256
_NUM_FILES = 16
_FILES = "baton-trace-*.jsonl"
# Made on import, so that a gateway's forked processes share it.
_OWN_SECRET = secrets.token_hex(32)


class TraceHasher:
    """Turns requests into lines. It remembers the segments whose blocks it has listed."""

    def __init__(self, secret: str) -> None:
        self._key = blake3(secret.encode(), derive_key_context="baton trace 1").digest()
        self._listed: LRUCache[int, bool] = LRUCache(_MAX_KNOWN_SEGMENTS)

    def describe(
        self, request: GenerateRequest, started_at: float, seconds: float
    ) -> RecordedRequest:
        packed = request.packed_token_ids + pack_tokens(request.output_token_ids)
        tokens = np.frombuffer(packed, "<u4").copy()
        for image in request.media:  # its placeholders are the same for every image
            tokens[image.offset] = int.from_bytes(blake3(image.digest.encode()).digest(4))
        data, segment_bytes = tokens.tobytes(), _SEGMENT_TOKENS * _TOKEN_BYTES
        root = blake3(blake3(request.cache_salt.encode()).digest(), key=self._key)

        segment_ids = _ids(root.copy(), data, segment_bytes)
        num_listed = 0
        while num_listed < len(segment_ids) and self._listed.get(segment_ids[num_listed]):
            num_listed += 1
        self._listed.update(dict.fromkeys(segment_ids[num_listed:], True))
        start, num_prompt_bytes = num_listed * segment_bytes, len(request.packed_token_ids)
        rest, hash_ids = root.copy().update(data[:start]), []
        if not start:
            hash_ids = _ids(rest, data[:segment_bytes], _FIRST_BLOCK_TOKENS * _TOKEN_BYTES)
        hash_ids += _ids(rest, data[start or segment_bytes :], _BLOCK_TOKENS * _TOKEN_BYTES)
        return RecordedRequest(
            baton_trace=1,
            timestamp=round(1000 * started_at, 1),
            duration=round(1000 * seconds, 1),
            input_length=num_prompt_bytes // _TOKEN_BYTES,
            output_length=len(request.output_token_ids),
            prompt_id=_ids(root, data[:num_prompt_bytes], num_prompt_bytes)[0],
            segment_tokens=_SEGMENT_TOKENS,
            segment_ids=segment_ids[:num_listed],
            block_tokens=_BLOCK_TOKENS,
            first_block_tokens=_FIRST_BLOCK_TOKENS,
            hash_ids=hash_ids,
        )


def _ids(hasher: blake3, data: bytes, step: int) -> list[int]:
    """After each whole step. Feeds `hasher`."""
    pieces = (data[end - step : end] for end in range(step, len(data) + 1, step))
    return [int.from_bytes(hasher.update(piece).digest(_ID_BYTES)) for piece in pieces]


class TraceFolder:
    """This process's files in a folder that others share. The oldest make room for new ones."""

    def __init__(self, path: Path, max_bytes: int, num_writers: int = 1) -> None:
        """Raises UserError."""
        self._path, self._max_bytes = path.expanduser(), max_bytes
        self._file_bytes = max_bytes // (_NUM_FILES * num_writers)
        self._file: Path | None = None
        self._num_written = 0
        try:
            self._path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._path).close()
        except OSError as error:
            problem = f"cannot write to {path}: {error.strerror}"
            raise UserError(f"gateway.trace_path: {problem}") from None

    def append(self, line: bytes) -> None:
        """Raises OSError, and then leaves no part of the line."""
        if len(line) > self._max_bytes:
            raise OSError("one request's line is over gateway.trace_bytes")
        if self._file is None or self._num_written + len(line) > self._file_bytes:
            self._path.mkdir(parents=True, exist_ok=True)
            self._make_room(max(self._max_bytes // _NUM_FILES, len(line)))
            stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
            self._file = self._path / _FILES.replace("*", f"{stamp}-{secrets.token_hex(4)}")
            self._num_written = 0
        path, self._file = self._file, None  # after a failure, start a new one
        with path.open("ab", buffering=0) as file:
            size = file.tell()
            if file.write(line) != len(line):
                file.truncate(size)
                raise OSError("the disk is full")
        self._file, self._num_written = path, self._num_written + len(line)

    def _make_room(self, num_bytes: int) -> None:
        files: list[tuple[os.stat_result, Path]] = []
        for path in self._path.glob(_FILES):
            with suppress(FileNotFoundError):  # another writer has removed it
                files.append((path.stat(), path))
        for status, path in sorted(files, key=lambda each: -each[0].st_mtime_ns):
            num_bytes += status.st_size
            if num_bytes > self._max_bytes:
                path.unlink(missing_ok=True)


class TraceRecorder:
    """Owns the thread that hashes and writes. A slow or full disk loses lines, never a request."""

    def __init__(self, config: Config, path: Path) -> None:
        """Raises UserError."""
        secret = config.security.cluster_secret
        self._hasher = TraceHasher(secret.get_secret_value() if secret else _OWN_SECRET)
        self._folder = TraceFolder(path, config.gateway.trace_bytes, config.gateway.processes)
        self._waiting: queue.Queue[tuple[GenerateRequest, float, float]] = queue.Queue(_MAX_WAITING)
        self._warned_at = float("-inf")
        threading.Thread(target=self._write, name="baton-trace", daemon=True).start()

    def record(self, request: GenerateRequest, started_at: float) -> None:
        """Of a request that has ended, and no longer changes. `started_at` is since the epoch."""
        if request.output_token_ids:
            request.ClearField("engine_request")  # it may hold images
            try:
                self._waiting.put_nowait((request, started_at, max(0, time.time() - started_at)))
            except queue.Full:
                self._warn("the disk is too slow")

    def _write(self) -> None:
        while True:
            line = self._hasher.describe(*self._waiting.get()).model_dump_json()
            try:
                self._folder.append(f"{line}\n".encode())
            except OSError as error:
                self._warn(str(error))

    def _warn(self, problem: str) -> None:
        if time.monotonic() - self._warned_at > 60:
            self._warned_at = time.monotonic()
            logger.warning("requests are missing from the trace: %s", problem)

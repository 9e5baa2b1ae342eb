"""What to send to the next router when a stream breaks. It does no I/O."""

import secrets
import struct
import time

import grpc

from baton_client.generation_pb2 import GenerateRequest, Output

_PAUSE_SECONDS = 0.2
# A router that is shutting down cancels its calls.
_LOST = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED


class Continuation:
    """One answer, over as many routers as it takes. `request` always asks for the rest of it."""

    def __init__(self, request: GenerateRequest, num_routers: int, patience_seconds: float) -> None:
        self.request = GenerateRequest()
        self.request.CopyFrom(request)
        if request.token_ids and not request.packed_token_ids:
            ids = request.token_ids
            self.request.packed_token_ids = struct.pack(f"<{len(ids)}I", *ids)
            self.request.ClearField("token_ids")
        if not request.sampling.HasField("seed"):
            # With a seed, any router continues the answer as the first one would have.
            self.request.sampling.seed = secrets.randbits(62)
        self.has_ended = False
        self._num_routers, self._patience_seconds = num_routers, patience_seconds
        self._timeout_seconds, self._started_at = request.timeout_seconds, time.monotonic()
        self._num_failures, self._failed_at = 0, 0.0

    def note(self, output: Output) -> None:
        self.request.output_token_ids.extend(output.token_ids)
        self.has_ended = bool(output.finish)
        if output.token_ids:
            self._num_failures = 0

    def pause_after(self, code: grpc.StatusCode) -> float | None:
        """Seconds to wait before the next router is tried, or None if the error stands."""
        now = time.monotonic()
        # An answer that has begun cannot come back later, so it waits out an overload too.
        is_overload = code == grpc.StatusCode.RESOURCE_EXHAUSTED and self.request.output_token_ids
        if not (code in _LOST or is_overload):
            return None
        if not self._num_failures:
            self._failed_at = now
        self._num_failures += 1
        if self._timeout_seconds:
            self.request.timeout_seconds = self._started_at + self._timeout_seconds - now
            if self.request.timeout_seconds <= 0:
                return None
        if self._num_failures % self._num_routers:
            return 0.0
        return _PAUSE_SECONDS if now - self._failed_at < self._patience_seconds else None

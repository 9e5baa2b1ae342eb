"""A span and a log line for each attempt on this worker."""

import logging
import time
from dataclasses import dataclass

from cluster_api.logs import log_request
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import PullResult
from cluster_api.tracing import Span
from kv_transfer.scheduler.request_state import RequestSnapshotState

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AttemptArrival:
    """Of an attempt: the request that it serves, and when this worker got it."""

    request_id: str
    traceparent: str
    received_at: float

    @classmethod
    def of(cls, request: pb.GenerateRequest) -> "AttemptArrival":
        return cls(request.request_id, request.traceparent, time.time())


class AttemptTrace:
    """Says nothing of the worker's own probes."""

    def __init__(self, arrival: AttemptArrival, state: RequestSnapshotState) -> None:
        self._arrival, self._state = arrival, state
        self._kind = "prefill" if state.export_lease_id else "decode"
        self._span = Span(self._kind, arrival.traceparent, started_at=arrival.received_at)

    def on_pull(self, result: PullResult) -> None:
        """Its pieces are spread over the prefill; the span shows their sum, at the end."""
        if result.outcome != PullResult.UNNEEDED:
            now, moved = time.time(), {"moved_bytes": result.moved_bytes}
            self._span.stage("pull", now - result.seconds, now, moved, result.error)
        if result.error:
            logger.warning("pull for %s failed: %r", self._arrival.request_id, result.error)

    def end(self, last: pb.Output | None) -> None:
        """`last` is None for an attempt that was aborted."""
        if self._state.is_probe:
            return  # a span that never ends is never sent
        finish = pb.Finish.Name(last.finish).removeprefix("FINISH_") if last else "aborted"
        request_id, reuse = self._arrival.request_id, self._state.reuse
        facts: dict[str, str | int] = {
            "outcome": finish.lower(),
            "resumed_tokens": reuse.num_cached_tokens,
            "moved_bytes": reuse.moved_bytes,
            "miss_reason": reuse.miss_reason,
        }
        self._span.end({"request_id": request_id, **facts}, last.error.message if last else "")
        log_request(
            f"{self._kind} ended",
            request_id,
            trace_id=self._span.trace_id,
            **facts,
            seconds=time.time() - self._arrival.received_at,
        )

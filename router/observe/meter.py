"""One request, as metrics, a span, a log line and a row of the dashboard's timeline."""

import time
from collections import Counter

from cluster_api.logs import log_request
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.activity_pb2 import RequestRecord
from cluster_api.proto.worker_pb2 import PullResult
from cluster_api.tokens import Token
from cluster_api.tracing import Span
from router.observe import metrics
from router.request.observer import LifecycleObserver, MoveReason

_MAX_TEXT = 200
_MAX_REASON = 400
_MAX_PLACEMENTS = 8
_PREDICTIONS = {-1: "under", 0: "exact", 1: "over"}


class RequestMeter(LifecycleObserver):
    """Owns one request's span and record. Called by its lifecycle, on the router's event loop."""

    def __init__(self, request: pb.GenerateRequest, totals: Counter[str]) -> None:
        """Sets the request's `traceparent`, so that workers' spans hang from the router's."""
        self._totals, self._span = totals, Span("route", request.traceparent)
        request.traceparent = self._span.traceparent
        self.record = RequestRecord(
            request_id=request.request_id[:_MAX_TEXT],
            tenant=request.tenant[:_MAX_TEXT],
            trace_id=self._span.trace_id,
            arrived_at=time.time(),
            prompt_tokens=len(request.packed_token_ids) // 4,
        )
        self.num_output_tokens = 0
        """Through this router."""
        self._num_earlier_tokens = len(request.output_token_ids)
        self._num_moves = 0
        self._arrived_at = self._waiting_since = self._placed_at = time.monotonic()
        self._last_token_at = 0.0
        self._num_predicted_tokens = 0
        self._moved_because = ""
        totals["arrived"] += 1
        metrics.RUNNING.inc()

    def observe(self, output: pb.Output | Token) -> None:
        """Every output to the client. This runs for each token: keep the first branch short."""
        if isinstance(output, tuple):
            now = time.monotonic()
            metrics.INTER_TOKEN.add(now - self._last_token_at)
            self._last_token_at = now
            self.num_output_tokens += 1
            return
        if count := len(output.token_ids):
            now = time.monotonic()
            if self.num_output_tokens:
                metrics.INTER_TOKEN.add(now - self._last_token_at, count)
            else:
                self._on_first_tokens(output.reuse, count, now)
            self._last_token_at = now
            self.num_output_tokens += count
        elif output.HasField("placement"):
            self._on_placement(output.placement)
        if output.finish:
            self._on_end(output)

    def on_prefilled(self) -> None:
        now = time.monotonic()
        metrics.PREFILL.add(now - self._placed_at)
        self._stage("remote prefill", self._placed_at, now)
        if not self.num_output_tokens:
            self.record.prefilled_seconds = now - self._arrived_at

    def on_pull(self, worker_id: str, result: PullResult) -> None:
        if result.outcome == PullResult.PULLED:
            metrics.TRANSFER.add(result.seconds)
            self.record.transfer_seconds += result.seconds
        self.record.moved_bytes += result.moved_bytes
        self._totals["moved_bytes"] += result.moved_bytes
        metrics.MOVED_BYTES.inc(result.moved_bytes)

    def on_move(self, reason: MoveReason) -> None:
        self._moved_because, self._waiting_since = reason, time.monotonic()
        self._num_moves += 1
        self._totals["moves"] += 1
        self._span.event("moved", {"reason": reason, "output_tokens": self.num_output_tokens})
        metrics.FAILOVERS.labels(reason).inc()

    def _on_placement(self, placement: pb.Placement) -> None:
        now = self._placed_at = time.monotonic()
        is_local = placement.prefill_worker == placement.decode_worker
        metrics.PLACEMENTS.labels("local" if is_local else "disaggregated").inc()
        if not self.record.placements:
            metrics.QUEUE.add(now - self._arrived_at)
        self._num_predicted_tokens = placement.num_predicted_cached_tokens
        where = {
            "prefill_worker": placement.prefill_worker,
            "decode_worker": placement.decode_worker,
            "reason": placement.reason[:_MAX_REASON],
        }
        self._stage("queue", self._waiting_since, now, where)
        del self.record.placements[_MAX_PLACEMENTS - 1 :]
        self.record.placements.add(
            seconds=now - self._arrived_at, moved_because=self._moved_because, **where
        )

    def _on_first_tokens(self, reuse: pb.Reuse, count: int, now: float) -> None:
        record, num_cached = self.record, reuse.num_cached_tokens
        record.first_token_seconds, record.cached_tokens = now - self._arrived_at, num_cached
        record.source, record.miss_reason = metrics.SOURCES[reuse.source], reuse.miss_reason
        metrics.FIRST_TOKEN.add(record.first_token_seconds)
        if count > 1:
            metrics.INTER_TOKEN.add(0, count - 1)
        num_computed = max(0, record.prompt_tokens - num_cached)
        metrics.MISSED_TOKENS.labels(reuse.miss_reason or "new_tokens").inc(num_computed)
        self._totals["computed"] += num_computed
        if num_cached:
            metrics.CACHED_TOKENS.labels(record.source).inc(num_cached)
            self._totals[record.source] += num_cached
        predicted = self._num_predicted_tokens
        sign = (predicted > num_cached) - (predicted < num_cached)
        metrics.PREDICTIONS.labels(_PREDICTIONS[sign]).inc()
        self._span.event("first token", {})

    def _on_end(self, output: pb.Output) -> None:
        record = self.record
        record.ended_seconds = time.monotonic() - self._arrived_at
        record.outcome = metrics.FINISHES[output.finish]
        self._totals["ended"] += 1
        metrics.RUNNING.dec()
        metrics.REQUESTS.labels(record.outcome).inc()
        if output.finish == pb.FINISH_ERROR:
            record.outcome = metrics.ERROR_CODES[output.error.code]
            record.error = output.error.message[:_MAX_TEXT]
            metrics.ERRORS.labels(record.outcome).inc()
            if output.error.code != pb.Error.INVALID:
                self._totals[
                    "refused" if output.error.code == pb.Error.OVERLOADED else "failed"
                ] += 1
        elif output.finish != pb.FINISH_CANCELLED:
            metrics.DURATION.add(record.ended_seconds)
        last = record.placements[-1] if record.placements else RequestRecord.Step()
        first_token = record.first_token_seconds or None
        queue_seconds = record.placements[0].seconds if record.placements else record.ended_seconds
        facts: dict[str, str | float | None] = {
            "tenant": record.tenant,
            "outcome": record.outcome,
            "prefill_worker": last.prefill_worker,
            "decode_worker": last.decode_worker,
            "prompt_tokens": record.prompt_tokens,
            "cached_tokens": record.cached_tokens,
            "output_tokens": self._num_earlier_tokens + self.num_output_tokens,
            "earlier_output_tokens": self._num_earlier_tokens or None,
            "source": record.source,
            "miss_reason": record.miss_reason,
            "seconds": record.ended_seconds,
            "queue_seconds": queue_seconds,
            "remote_prefill_seconds": max(0.0, record.prefilled_seconds - queue_seconds),
            "transfer_seconds": record.transfer_seconds,
            "first_token_seconds": first_token,
            "decode_seconds": first_token and record.ended_seconds - first_token,
            "moved_bytes": int(record.moved_bytes),
            "failovers": self._num_moves,
            "predicted_cached_tokens": self._num_predicted_tokens if record.placements else None,
            "reason": last.reason,
        }
        self._span.end({"request_id": record.request_id, **facts}, record.error)
        log_request(
            "ended", record.request_id, trace_id=record.trace_id, **facts, error=record.error
        )

    def _stage(
        self, name: str, start: float, end: float, attributes: dict[str, str] | None = None
    ) -> None:
        to_epoch = self.record.arrived_at - self._arrived_at
        self._span.stage(name, start + to_epoch, end + to_epoch, attributes)

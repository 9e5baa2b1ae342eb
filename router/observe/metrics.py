"""The router's Prometheus metrics. Every label has a few fixed values, none a client's."""

from collections.abc import Iterable

from prometheus_client import REGISTRY, Counter, Gauge

from cluster_api.proto import generation_pb2 as pb
from router.observe.latencies import LatencyHistogram

FINISHES = {number: name.removeprefix("FINISH_").lower() for name, number in pb.Finish.items()}
ERROR_CODES = {number: name.lower() for name, number in pb.Error.Code.items()}
SOURCES = {number: name.lower() for name, number in pb.Reuse.Source.items()}


def _counter(name: str, documentation: str, label: str, values: Iterable[str]) -> Counter:
    """Each series starts at zero, or `increase()` would miss its first event."""
    counter = Counter(name, documentation, [label])
    for value in values:
        counter.labels(value)
    return counter


def _latencies(name: str, documentation: str) -> LatencyHistogram:
    latencies = LatencyHistogram(name, documentation)
    REGISTRY.register(latencies)
    return latencies


REQUESTS = _counter(
    "baton_requests", "Requests that ended", "finish", ("stop", "length", "cancelled", "error")
)
ERRORS = _counter(
    "baton_errors", "Requests that failed or were refused", "code", ERROR_CODES.values()
)
RUNNING = Gauge("baton_running_requests", "Requests that have arrived and not ended")
QUEUED = Gauge("baton_queued_requests", "Requests that wait for a place")
PLACEMENTS = _counter("baton_placements", "Plans carried out", "path", ("local", "disaggregated"))
FAILOVERS = _counter(
    "baton_failovers",
    "Requests placed again",
    "reason",
    ("worker_lost", "unhealthy", "drain", "pull_failed", "evicted"),
)
CACHED_TOKENS = _counter(
    "baton_cached_tokens", "Prompt tokens that nobody computed", "source", ("local", "peer", "pool")
)
MISSED_TOKENS = _counter(
    "baton_missed_tokens",
    "Prompt tokens that were computed",
    "reason",
    ("new_tokens", "no_state", "evicted", "pull_failed", "pool_miss", "uncacheable"),
)
PREDICTIONS = _counter(
    "baton_reuse_predictions",
    "Requests, by how the predicted reuse compared with the real one",
    "outcome",
    ("exact", "over", "under"),
)
OUTPUT_TOKENS = Counter("baton_output_tokens", "Tokens sent to clients, up to a second ago")
MOVED_BYTES = Counter("baton_moved_bytes", "Snapshot bytes that workers pulled")
WORKERS = Gauge("baton_workers", "Workers and data-parallel ranks", ["role", "state"])
DEPARTURES = _counter(
    "baton_worker_departures",
    "Workers that left rotation",
    "cause",
    ("drained", "unhealthy", "lost"),
)
TARGETS = Gauge("baton_target_seconds", "The configured latency targets", ["stage"])
ROLE_CHANGES = _counter(
    "baton_role_changes", "Workers that took a new role", "role", ("prefill", "decode")
)

QUEUE = _latencies("baton_queue_seconds", "From arrival to placement")
PREFILL = _latencies("baton_prefill_seconds", "From placement to the end of a remote prefill")
TRANSFER = _latencies("baton_transfer_seconds", "Moving and checking one snapshot")
FIRST_TOKEN = _latencies("baton_first_token_seconds", "From arrival to the first token")
INTER_TOKEN = _latencies("baton_inter_token_seconds", "From one token to the next")
DURATION = _latencies("baton_request_seconds", "From arrival to the end of an answer")

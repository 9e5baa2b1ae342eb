"""A worker's Prometheus metrics. Every label has a few fixed values."""

from functools import partial

from prometheus_client import Counter, Gauge, Histogram

from cluster_api.proto.generation_pb2 import Reuse
from cluster_api.proto.worker_pb2 import Hello, Load, PullResult, Step

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)

COMPUTED_TOKENS = Counter("baton_worker_computed_tokens", "Tokens fed to the model", ["phase"])
STEP_SECONDS = Histogram("baton_worker_step_seconds", "Time of one engine step", buckets=_SECONDS)
RESUMED_TOKENS = Counter("baton_worker_resumed_tokens", "Tokens taken from a snapshot", ["source"])
PULLS = Counter("baton_worker_pulls", "Pulls that ended", ["outcome"])
PULLED_BYTES = Counter("baton_worker_pulled_bytes", "Bytes pulled and checked")
PULL_SECONDS = Histogram("baton_worker_pull_seconds", "Time moving one snapshot", buckets=_SECONDS)
CHECKSUM_FAILURES = Counter("baton_worker_checksum_failures", "Pulls whose bytes were wrong")
EXPIRED_LEASES = Counter("baton_worker_expired_leases", "Leases that nobody released")
EVICTIONS = Counter("baton_worker_evictions", "Parked snapshots that gave way")
REQUESTS = Gauge("baton_worker_requests", "Requests in the engine", ["state"])
CACHE_BYTES = Gauge("baton_worker_cache_bytes", "One rank's cache memory", ["use"])
ROLE = Gauge("baton_worker_role", "1 for the role that this worker has now", ["role"])

# A series that first appears at 1 shows no increase.
for _outcome in ("pulled", "failed", "unneeded"):
    PULLS.labels(_outcome)
for _source in ("local", "peer", "pool"):
    RESUMED_TOKENS.labels(_source)
for _phase in ("prefill", "decode"):
    COMPUTED_TOKENS.labels(_phase)


def record_step(step: Step) -> None:
    COMPUTED_TOKENS.labels("prefill").inc(step.num_prefill_tokens)
    COMPUTED_TOKENS.labels("decode").inc(step.num_decodes)
    STEP_SECONDS.observe(step.seconds)


def record_reuse(reuse: Reuse) -> None:
    if reuse.num_cached_tokens:
        RESUMED_TOKENS.labels(Reuse.Source.Name(reuse.source).lower()).inc(reuse.num_cached_tokens)


def record_pull(result: PullResult) -> None:
    PULLS.labels(PullResult.Outcome.Name(result.outcome).lower()).inc()
    PULLED_BYTES.inc(result.moved_bytes)
    if result.outcome == PullResult.PULLED:
        PULL_SECONDS.observe(result.seconds)
    elif "checksum mismatch" in result.error:
        CHECKSUM_FAILURES.inc()


def watch_role(hello: Hello) -> None:
    ROLE.labels("prefill").set_function(lambda: hello.role == "prefill")
    ROLE.labels("decode").set_function(lambda: hello.role == "decode")


def watch_load(latest: Load) -> None:
    """Gauges read `latest` when scraped, so the caller has only to keep it current."""
    for state in ("running", "waiting"):
        REQUESTS.labels(state).set_function(partial(getattr, latest, f"num_{state}"))
    for use in ("capacity", "used", "parked", "leased", "quarantined"):
        CACHE_BYTES.labels(use).set_function(partial(getattr, latest, f"{use}_bytes"))

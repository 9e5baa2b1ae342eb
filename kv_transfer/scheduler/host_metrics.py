"""The host tier's Prometheus metrics."""

from prometheus_client import Counter, Gauge, Histogram

COPIES = Counter(
    "baton_worker_host_copies", "Snapshots copied to or from the host tier", ["kind", "outcome"]
)
BYTES = Counter("baton_worker_host_copied_bytes", "Bytes of those copies, on all ranks", ["kind"])
RELOAD_SECONDS = Histogram(
    "baton_worker_host_reload_seconds",
    "Time copying and checking one snapshot from the host tier",
    buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5),
)
TIER_BYTES = Gauge("baton_worker_host_cache_bytes", "One rank's share of the host tier", ["use"])

# A series that first appears at 1 shows no increase.
for _kind in ("save", "reload"):
    BYTES.labels(_kind)
    for _outcome in ("done", "failed"):
        COPIES.labels(_kind, _outcome)
COPIES.labels("pool_write", "failed")
COPIES.labels("offer", "done")

"""The pool's Prometheus metrics, as one worker sees it."""

import math

from prometheus_client import Counter, Gauge

from kv_transfer.pool.directory import PoolDirectory

WRITES = Counter("baton_worker_pool_writes", "Snapshots due to be written", ["outcome"])
READS = Counter("baton_worker_pool_reads", "Pulls from the pool", ["outcome"])
BYTES = Counter("baton_worker_pool_bytes", "Bytes moved to and from the pool", ["direction"])
SUPERSEDED = Counter("baton_worker_pool_superseded", "Entries removed for a later turn's")
ENTRIES = Gauge("baton_worker_pool_entries", "Whole entries that this worker could read")
UP = Gauge("baton_worker_pool_up", "1 if the store answers its directory; NaN with no pool")
UP.set(math.nan)


def watch(directory: PoolDirectory) -> None:
    ENTRIES.set_function(lambda: len(directory.entries))
    UP.set_function(lambda: directory.is_up)
    # A series that first appears at 1 shows no increase.
    for outcome in ("written", "failed", "dropped"):
        WRITES.labels(outcome)
    for outcome in ("hit", "missing", "rejected", "unavailable"):
        READS.labels(outcome)
    for direction in ("read", "written"):
        BYTES.labels(direction)

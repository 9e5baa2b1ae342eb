"""What the workers' host tiers and the pool did in a run, over the workers' restarts."""

import contextlib
from collections import Counter

import httpx
from prometheus_client.parser import text_string_to_metric_families

from baton.chaos.cluster import OwnCluster
from cluster_api.errors import UserError

_SERIES = {
    ("baton_worker_host_copies_total", "reload", "done"): "reloads",
    ("baton_worker_host_copies_total", "reload", "failed"): "failed_copies",
    ("baton_worker_host_copies_total", "save", "failed"): "failed_copies",
    ("baton_worker_host_copies_total", "pool_write", "failed"): "failed_copies",
    ("baton_worker_pool_reads_total", None, "hit"): "pool_reads",
}


class TierCounts:
    """Owns the last counts of each process. Call `read` before any of them is ended."""

    def __init__(self, cluster: OwnCluster) -> None:
        self._cluster = cluster
        self._by_process: dict[tuple[str, float], Counter[str]] = {}

    def total(self, name: str) -> int:
        return sum(counts[name] for counts in self._by_process.values())

    def read(self) -> None:
        with contextlib.suppress(UserError):
            for url in filter(None, self._cluster.client.cluster()["metrics_urls"]):
                with contextlib.suppress(httpx.HTTPError):
                    self._note(url, httpx.get(url, trust_env=False).raise_for_status().text)

    def _note(self, url: str, text: str) -> None:
        counts, started_at = Counter[str](), 0.0
        for family in text_string_to_metric_families(text):
            for name, labels, value, *_ in family.samples:
                if name == "process_start_time_seconds":
                    started_at = value
                elif counted := _SERIES.get((name, labels.get("kind"), labels.get("outcome", ""))):
                    counts[counted] += int(value)
        self._by_process[url, started_at] = counts

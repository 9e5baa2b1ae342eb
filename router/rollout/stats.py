"""Latency and errors by version of the weights."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from prometheus_client import Counter, Gauge, Histogram

from cluster_api.proto.activity_pb2 import RequestRecord
from cluster_api.proto.rollout_pb2 import Rollout, VersionStatus
from router.observe.latencies import BOUNDS
from router.rollout.keeper import RolloutKeeper
from router.workers.fleet import Fleet

_NUM_RECENT = 1000
_OUTCOMES = {"overloaded": "refused", "invalid": "invalid", "cancelled": "cancelled"}

REQUESTS = Counter("baton_version_requests", "Requests that ended", ["weights", "outcome"])
FIRST_TOKEN = Histogram(
    "baton_version_first_token_seconds", "To the first token", ["weights"], buckets=BOUNDS
)
INTER_TOKEN = Histogram(
    "baton_version_inter_token_seconds", "An answer's mean gap", ["weights"], buckets=BOUNDS
)
SHARE = Gauge("baton_version_share", "Of new sessions, from 0 to 1", ["weights"])


class _Sample(NamedTuple):
    outcome: str
    first_token_seconds: float | None
    inter_token_seconds: float | None


class VersionStats:
    """Owns each version's latest requests. Called only on the router's event loop."""

    def __init__(self, fleet: Fleet, keeper: RolloutKeeper) -> None:
        self._fleet, self._keeper = fleet, keeper
        self._recent: dict[str, deque[_Sample]] = {}

    def observe(self, weights: str, record: RequestRecord, num_output_tokens: int) -> None:
        """A request that has ended."""
        outcome = _OUTCOMES.get(record.outcome, "failed" if record.error else "answered")
        first = gap = None
        if num_output_tokens:
            FIRST_TOKEN.labels(weights).observe(first := record.first_token_seconds)
            if num_output_tokens > 1:
                gap = (record.ended_seconds - first) / (num_output_tokens - 1)
                INTER_TOKEN.labels(weights).observe(gap)
        REQUESTS.labels(weights, outcome).inc()
        self._samples(weights).append(_Sample(outcome, first, gap))

    def publish(self) -> None:
        percents = self._keeper.percents()
        for weights in {*percents, *self._recent}:
            self._samples(weights)
            SHARE.labels(weights).set(percents.get(weights, 0) / 100)

    def describe(self) -> Rollout:
        record, percents = self._keeper.record, self._keeper.percents()
        versions = {v: VersionStatus(weights=v, percent=share) for v, share in percents.items()}
        for worker in self._fleet.serving():
            status = versions.setdefault(worker.weights, VersionStatus(weights=worker.weights))
            status.prefill_workers += worker.hello.role == "prefill"
            status.decode_workers += worker.hello.role == "decode"
        for weights, status in versions.items():
            samples = self._samples(weights)
            outcomes = [sample.outcome for sample in samples]
            status.requests = len(samples)
            status.failed, status.refused = outcomes.count("failed"), outcomes.count("refused")
            status.first_token.update(_quantiles(each.first_token_seconds for each in samples))
            status.inter_token.update(_quantiles(each.inter_token_seconds for each in samples))
        return Rollout(
            versions=versions.values(),
            revision=record.revision,
            by_workers=record.shares.by_workers,
            moves_sessions=record.shares.moves_sessions,
        )

    def _samples(self, weights: str) -> deque[_Sample]:
        if weights not in self._recent:
            self._recent[weights] = deque(maxlen=_NUM_RECENT)
            for outcome in ("answered", "failed", *_OUTCOMES.values()):
                REQUESTS.labels(weights, outcome)  # or `increase()` would miss its first event
        return self._recent[weights]


def _quantiles(values: Iterable[float | None]) -> dict[str, float]:
    known = [value for value in values if value is not None]
    return {f"p{q}": float(np.percentile(known, q)) for q in (50, 95) if known}

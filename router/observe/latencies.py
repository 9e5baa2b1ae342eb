"""A histogram that is cheap enough for every token, and that the router can read back."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

BOUNDS = tuple(round(d * 10.0**e, 6) for e in range(-3, 3) for d in (1, 1.5, 2, 3, 4, 5, 7.5))


class LatencyHistogram(Collector):
    """Has no lock: one thread adds, and a scrape copies the counts in one step."""

    def __init__(self, name: str, documentation: str) -> None:
        self._name, self._documentation = name, documentation
        self.counts = [0] * (len(BOUNDS) + 1)
        self._sum_seconds = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        """`count` events that took `seconds` together."""
        self.counts[bisect_left(BOUNDS, seconds / count)] += count
        self._sum_seconds += seconds

    def collect(self) -> Iterator[HistogramMetricFamily]:
        names = [*map(floatToGoString, BOUNDS), "+Inf"]
        buckets = list(zip(names, accumulate(self.counts.copy()), strict=True))
        yield HistogramMetricFamily(self._name, self._documentation, buckets, self._sum_seconds)


def quantile(counts: Sequence[int], share: float) -> float:
    """Interpolated within its bucket, as Prometheus does. There must be at least one count."""
    rank = share * sum(counts)
    for low, high, count in zip((0.0, *BOUNDS), BOUNDS, counts, strict=False):
        if count and rank <= count:
            return low + (high - low) * rank / count
        rank -= count
    return BOUNDS[-1]

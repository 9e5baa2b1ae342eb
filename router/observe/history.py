"""The last few minutes of this router's traffic, in bounded memory."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

from cluster_api.proto.activity_pb2 import Interval
from router.observe import metrics
from router.observe.latencies import quantile

_NUM_MARKS = 300
_MARKS_PER_INTERVAL = 3
_QUANTILES = {"p50": 0.5, "p95": 0.95}


class _Mark(NamedTuple):
    at: float
    totals: Counter[str]
    first_token: list[int]
    inter_token: list[int]


class TrafficHistory:
    """Keeps running totals at each mark, so that any two marks give an interval."""

    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        """Request meters add to these. `Interval.counts` lists the names."""
        self._marks: deque[_Mark] = deque(maxlen=_NUM_MARKS)
        self._num_marks = 0

    def mark(self, now: float) -> Counter[str]:
        """Call once a second. Returns what was added since the last call."""
        first, inter = metrics.FIRST_TOKEN.counts.copy(), metrics.INTER_TOKEN.counts.copy()
        totals = self.totals.copy()
        totals["output_tokens"] = sum(first) + sum(inter)
        added = totals - (self._marks[-1].totals if self._marks else Counter())
        self._marks.append(_Mark(now, totals, first, inter))
        self._num_marks += 1
        return added

    def intervals(self) -> list[Interval]:
        # Cut at the same marks each time, so that a chart scrolls and does not flicker.
        first = (len(self._marks) - self._num_marks) % _MARKS_PER_INTERVAL
        cuts = list(self._marks)[first::_MARKS_PER_INTERVAL]
        return list(map(_between, cuts, cuts[1:]))

    def last(self, seconds: float) -> Interval:
        """Up to the latest mark, of which there must be one."""
        end = self._marks[-1]
        return _between(next(mark for mark in self._marks if mark.at >= end.at - seconds), end)


def _between(start: _Mark, end: _Mark) -> Interval:
    return Interval(
        ended_at=end.at,
        seconds=end.at - start.at,
        counts=end.totals - start.totals,
        first_token=_quantiles(start.first_token, end.first_token),
        inter_token=_quantiles(start.inter_token, end.inter_token),
    )


def _quantiles(start: Sequence[int], end: Sequence[int]) -> dict[str, float]:
    counts = [after - before for before, after in zip(start, end, strict=True)]
    return {name: quantile(counts, q) for name, q in _QUANTILES.items()} if any(counts) else {}

"""Percentiles of a sample, computed one way for every report."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Percentiles:
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Percentiles":
        """All zero if there are no values."""
        return cls(*(percentile(values, rank) or 0.0 for rank in (50, 90, 99, 100)))


def percentile(values: Sequence[float], rank: float) -> float | None:
    """`rank` is from 0 to 100. Interpolates between neighbours; None if there are no values."""
    return float(np.percentile(values, rank)) if len(values) else None

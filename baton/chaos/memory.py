"""Whether a process's memory is flat."""

from collections.abc import Sequence
from statistics import median_high

MAX_GROWTH = 0.05
# In a shorter run, buffers and the allocator's heap are still reaching their working size.
MIN_REQUESTS = 1000


def late_levels(samples: Sequence[int]) -> tuple[int, int]:
    """The medians of the third and the last quarter. A heap swings by more than `MAX_GROWTH`."""
    middle, late = len(samples) // 2, 3 * len(samples) // 4
    return median_high(samples[middle : max(late, middle + 1)]), median_high(samples[late:])


def has_grown(samples: Sequence[int]) -> bool:
    before, after = late_levels(samples)
    return after > before * (1 + MAX_GROWTH)

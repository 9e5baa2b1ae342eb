"""The smallest cluster that meets the targets, found by simulating a few."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from baton.simulation.results import SimulationSummary
from baton.simulation.scenario import ClusterShape

UNLIMITED_POOL_BYTES = 1 << 60
_PREFILL_SHARES = (1 / 3, 1 / 6, 1 / 2)
_POOL_SIZES = (0, *(1 << power for power in range(28, 51)))


@dataclass(frozen=True)
class Advice:
    disaggregated: ClusterShape | None
    colocated: ClusterShape | None
    """Either is None if no size within the limit meets the targets."""
    trials: dict[ClusterShape, SimulationSummary]

    @property
    def best(self) -> ClusterShape | None:
        """Fewer workers, and then more requests within the targets. Colocated wins a tie."""
        shapes = filter(None, (self.colocated, self.disaggregated))
        return min(shapes, key=lambda s: (s.num_workers, -self.trials[s].attainment), default=None)


class Planner:
    """Searches cluster shapes on the caller's thread, and keeps the result of each that it tries.

    It assumes that more workers, or a larger pool, never do worse.
    """

    def __init__(self, run: Callable[[ClusterShape], SimulationSummary], attainment: float) -> None:
        self._run, self._attainment = run, attainment
        self._trials: dict[ClusterShape, SimulationSummary] = {}

    def advise(self, max_workers: int) -> Advice:
        colocated = self._smallest(self._colocated, 1, 1 + max_workers // 16, max_workers)
        guess = colocated.num_workers if colocated else max_workers
        split = self._smallest(self._disaggregated, 2, max(2, guess), max_workers)
        split, colocated = (s and self._with_least_pool(s) for s in (split, colocated))
        return Advice(split, colocated, self._trials)

    def _meets(self, shape: ClusterShape) -> bool:
        if shape not in self._trials:
            self._trials[shape] = self._run(shape)
        return self._trials[shape].attainment >= self._attainment

    def _colocated(self, count: int) -> ClusterShape | None:
        shape = ClusterShape(0, count, UNLIMITED_POOL_BYTES)
        return shape if self._meets(shape) else None

    def _disaggregated(self, count: int) -> ClusterShape | None:
        splits = (min(count - 1, max(1, round(count * share))) for share in _PREFILL_SHARES)
        shapes = (
            ClusterShape(prefill, count - prefill, UNLIMITED_POOL_BYTES) for prefill in splits
        )
        return next(filter(self._meets, shapes), None)

    @staticmethod
    def _smallest(
        find: Callable[[int], ClusterShape | None], least: int, guess: int, most: int
    ) -> ClusterShape | None:
        if least > most:
            return None
        too_few, enough, stride = least - 1, guess, 1 + guess // 4
        while (best := find(enough)) is None:
            if enough == most:
                return None
            too_few, enough, stride = enough, min(most, enough + stride), 3 * stride
        while enough - too_few > 1:
            middle = (too_few + enough + 1) // 2
            if found := find(middle):
                best, enough = found, middle
            else:
                too_few = middle
        return best

    def _with_least_pool(self, shape: ClusterShape) -> ClusterShape:
        too_small, enough = -1, len(_POOL_SIZES)
        while enough - too_small > 1:
            middle = 0 if too_small < 0 else (too_small + enough) // 2
            if self._meets(tried := replace(shape, pool_bytes=_POOL_SIZES[middle])):
                shape, enough = tried, middle
            else:
                too_small = middle
        return shape

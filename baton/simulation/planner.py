"""The smallest cluster that meets the targets, found by simulating a few."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import sqrt
from operator import attrgetter

from baton.simulation.results import SimulationSummary
from baton.simulation.scenario import ClusterShape

UNLIMITED_POOL_BYTES = 1 << 60
_PREFILL_SHARES = (1 / 3, 1 / 6, 1 / 2)
_POOL_SIZES = (0, *(1 << power for power in range(28, 51)))

GpuCounter = Callable[[ClusterShape], int]


@dataclass(frozen=True)
class Advice:
    disaggregated: ClusterShape | None
    colocated: ClusterShape | None
    """Either is None if no size within the limit meets the targets."""
    trials: dict[ClusterShape, SimulationSummary]
    count_gpus: GpuCounter

    @property
    def best(self) -> ClusterShape | None:
        """Fewer GPUs, and then more requests within the targets. Colocated wins a tie."""
        shapes = filter(None, (self.colocated, self.disaggregated))
        return min(
            shapes, key=lambda s: (self.count_gpus(s), -self.trials[s].attainment), default=None
        )

    @property
    def rival(self) -> ClusterShape | None:
        """The best that the other kind of cluster did with no more GPUs than `best`."""
        if (best := self.best) is None:
            return None
        others = (s for s in self.trials if bool(s.num_prefill) != bool(best.num_prefill))
        affordable = (s for s in others if self.count_gpus(s) <= self.count_gpus(best))
        return max(affordable, key=lambda s: self.trials[s].attainment, default=None)

    @property
    def is_clear(self) -> bool:
        """Whether `best` leads its rival by two standard errors of a sample of this size."""
        if (best := self.best) is None or (rival := self.rival) is None:
            return best is not None
        ours, theirs = self.trials[best], self.trials[rival]
        variance = sum(each.attainment * (1 - each.attainment) for each in (ours, theirs))
        return ours.attainment - theirs.attainment > 2 * sqrt(variance / ours.num_requests)


class Planner:
    """Searches cluster shapes on the caller's thread, and keeps the result of each that it tries.

    It assumes that more workers, or a larger pool, never do worse.
    """

    def __init__(
        self,
        run: Callable[[ClusterShape], SimulationSummary],
        attainment: float,
        count_gpus: GpuCounter = attrgetter("num_workers"),
    ) -> None:
        self._run, self._attainment, self._count_gpus = run, attainment, count_gpus
        self._trials: dict[ClusterShape, SimulationSummary] = {}

    def advise(self, max_workers: int) -> Advice:
        colocated = self._smallest(self._colocated, 1, 1 + max_workers // 16, max_workers)
        guess = colocated.num_workers if colocated else max_workers
        split = self._smallest(self._disaggregated, 2, max(2, guess), max_workers)
        # Each kind at the other's size, by which to tell whether the difference is clear.
        if split:
            self._colocated(split.num_workers)
        if colocated and colocated.num_workers > 1:
            self._disaggregated(colocated.num_workers)
        split, colocated = (s and self._with_least_pool(s) for s in (split, colocated))
        return Advice(split, colocated, self._trials, self._count_gpus)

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

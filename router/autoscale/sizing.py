"""From a pool's demand to its wanted size, with hysteresis in both load and time."""

import math
from collections import deque

from cluster_api.config.autoscale import AutoscaleConfig


class PoolSizer:
    """Grows to the least that a whole `up_seconds` needed; shrinks to the most in `down_seconds`.

    Demand is counted in workers, not against the present size. So asking again while new workers
    load their weights does not ask for more.
    """

    def __init__(
        self, config: AutoscaleConfig, bounds: tuple[int, int], num_initial: int, now: float
    ) -> None:
        self._config, self._bounds, self._started_at = config, bounds, now
        self._history: deque[tuple[float, float]] = deque()
        self.num_wanted = self._clamp(num_initial)

    def update(self, demand: float, num_ready: int, now: float) -> int:
        config, history, age = self._config, self._history, now - self._started_at
        history.append((now, demand))
        while history[0][0] < now - max(config.up_seconds, config.down_seconds):
            history.popleft()
        wanted = self.num_wanted
        if age < config.down_seconds:
            # A router that has just started knows no reason to stop anyone.
            wanted = max(wanted, num_ready)
        else:
            peak = max(value for at, value in history if at >= now - config.down_seconds)
            wanted = min(wanted, math.ceil(peak / config.low_load))
        if age >= config.up_seconds:
            floor = min(value for at, value in history if at >= now - config.up_seconds)
            wanted = max(wanted, math.ceil(floor / config.high_load))
        self.num_wanted = self._clamp(wanted)
        return self.num_wanted

    def _clamp(self, count: int) -> int:
        return max(self._bounds[0], min(count, self._bounds[1]))

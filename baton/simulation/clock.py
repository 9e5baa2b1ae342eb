"""Simulated time."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count


@dataclass(slots=True)
class SimulatedTimer:
    action: Callable[[], object] | None

    def cancel(self) -> None:
        self.action = None


class SimulatedClock:
    """Stands in for the event loop. Everything in a simulation runs from `run`, on one thread.

    Actions that are due at the same time run in the order in which they were added.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, SimulatedTimer]] = []
        self._numbers = count()

    def time(self) -> float:
        return self.now

    def call_later(self, seconds: float, action: Callable[[], object]) -> SimulatedTimer:
        timer = SimulatedTimer(action)
        heapq.heappush(self._events, (self.now + max(0.0, seconds), next(self._numbers), timer))
        return timer

    def run(self, until: float = float("inf")) -> None:
        """Until that time, or until nothing is left to happen."""
        while self._events and self._events[0][0] <= until:
            self.now, _, timer = heapq.heappop(self._events)
            if timer.action:
                timer.action()
        if until < float("inf"):
            self.now = max(self.now, until)

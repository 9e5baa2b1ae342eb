"""Simulated time."""

import heapq
from collections.abc import Callable
from itertools import count


class SimulatedClock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = count()

    def call_later(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self.now + max(0.0, seconds), next(self._numbers), action))

    def run(self, until: float = float("inf")) -> None:
        """Until that time, or until nothing is left to happen."""
        while self._events and self._events[0][0] <= until:
            self.now, _, action = heapq.heappop(self._events)
            action()
        if until < float("inf"):
            self.now = max(self.now, until)

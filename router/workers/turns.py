"""Spreading a burst of work over several turns of the event loop."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

Job = Callable[[], None]


class TurnLimiter:
    """Runs jobs in their order of arrival, for about `turn_seconds` in each turn of one event loop.

    asyncio runs all that is ready before it looks at a socket or a timer again, so hundreds of
    reports that arrive together would hold up everything else. While the loop keeps up, a job runs
    at once, and its caller is not suspended.
    """

    def __init__(self, turn_seconds: float, clock: Callable[[], float] = time.perf_counter) -> None:
        self._turn_seconds, self._clock = turn_seconds, clock
        self._seconds_left = turn_seconds
        """While it is used up, `_begin_turn` is scheduled. Only then does any job wait."""
        self._waiting: deque[tuple[Job, asyncio.Future[None]]] = deque()

    async def run(self, job: Job) -> None:
        """Raises what `job` raises. If the caller is cancelled while it waits, `job` never runs."""
        if self._seconds_left > 0:
            self._spend(job)
        else:
            done = asyncio.get_running_loop().create_future()
            self._waiting.append((job, done))
            await done

    def _spend(self, job: Job) -> None:
        began_at = self._clock()
        try:
            job()
        finally:
            self._seconds_left -= self._clock() - began_at
            if self._seconds_left <= 0:
                asyncio.get_running_loop().call_soon(self._begin_turn)

    def _begin_turn(self) -> None:
        self._seconds_left = self._turn_seconds
        while self._waiting and self._seconds_left > 0:
            job, done = self._waiting.popleft()
            if done.cancelled():
                continue
            try:
                self._spend(job)
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)

"""Under load, the tokens that wait for one client go out as one event."""

import asyncio
from time import monotonic

from cluster_api.proto.generation_pb2 import Output
from cluster_api.tokens import as_output

_MAX_WAIT_SECONDS = 0.1


class Pacer:
    """Bounds the rate of events, since an event costs far more than a token.

    It owns the outputs that wait. Only the event loop calls it, and only one task calls `take`.
    A request's tokens keep their order, and its first and last outputs never wait.
    """

    def __init__(self, events_per_second: float) -> None:
        self._events_per_second = events_per_second
        self._urgent: list[Output] = []
        self._waiting: dict[str, Output] = {}
        self._due_at, self._pause = 0.0, 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._wakeup = asyncio.Event()

    def put(self, request_id: str, output: Output, is_urgent: bool) -> None:
        """Takes over `output`. An urgent one goes at once, with what waited before it."""
        waiting = self._waiting.setdefault(request_id, output)
        if waiting is not output:
            waiting.MergeFrom(output)
        if is_urgent:
            self._urgent.append(self._waiting.pop(request_id))
        if is_urgent or self._timer is None:
            self._wakeup.set()

    def put_token(self, request_id: str, token_id: int) -> None:
        if waiting := self._waiting.get(request_id):
            waiting.token_ids.append(token_id)
        else:
            self.put(request_id, as_output((request_id, token_id)), False)

    async def take(self) -> list[Output]:
        if self._pause:
            # Counted from when the last batch has been written. From its start, a batch that took
            # longer than its pause would leave no time to read, and so nothing would ever merge.
            await asyncio.sleep(0)
            self._due_at, self._pause = monotonic() + self._pause, 0.0
        while True:
            await self._wakeup.wait()
            self._wakeup.clear()
            ready, self._urgent, now = self._urgent, [], monotonic()
            if self._waiting and now >= self._due_at:
                self._pause = min(len(self._waiting) / self._events_per_second, _MAX_WAIT_SECONDS)
                ready += self._waiting.values()
                self._waiting = {}
            elif self._waiting and self._timer is None:
                delay = max(self._due_at - now, 0.001)  # the loop's clock counts milliseconds
                self._timer = asyncio.get_running_loop().call_later(delay, self._on_due)
            if ready:
                return ready

    def _on_due(self) -> None:
        self._timer = None
        self._wakeup.set()

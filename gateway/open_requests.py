"""How many requests one process has open, and the memory of their bodies."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from gateway.errors import ApiError


@dataclass(eq=False)
class OpenRequest:
    num_bytes: int = 0


class OpenRequests:
    """Counts a body from its first byte to the end of its answer. Only the event loop calls it.

    Bytes count as they arrive, so a declared length holds nothing. A body that is still arriving
    counts twice, because parsing will copy it. Over the budget, the largest of those gives way: so
    a client that fills the budget with uploads loses its own, and smaller requests go on.
    """

    def __init__(self, max_requests: int, budget_bytes: int) -> None:
        self._max_requests, self._budget_bytes = max_requests, budget_bytes
        self._num_requests = self.used_bytes = 0
        self._uploads: dict[OpenRequest, Callable[[], None]] = {}

    @contextmanager
    def open(self) -> Iterator[OpenRequest]:
        """Raises ApiError if there are too many."""
        if self._num_requests >= self._max_requests:
            problem = "this gateway has too many requests open (gateway.limits.connections)"
            raise ApiError(429, problem, retry_after_seconds=1)
        request = OpenRequest()
        self._num_requests += 1
        try:
            yield request
        finally:
            self._num_requests -= 1
            self.used_bytes -= request.num_bytes

    @contextmanager
    def uploading(self, request: OpenRequest, give_way: Callable[[], None]) -> Iterator[None]:
        """`give_way` may be called once, and must free what has arrived."""
        self._uploads[request] = give_way
        try:
            yield
        finally:
            if self._uploads.pop(request, None):
                self.used_bytes -= request.num_bytes

    def add(self, request: OpenRequest, num_bytes: int) -> None:
        """Call within `uploading`. It may make this very request give way."""
        if request not in self._uploads:
            return
        request.num_bytes += num_bytes
        self.used_bytes += 2 * num_bytes
        while self.used_bytes > self._budget_bytes:
            largest = max(self._uploads, key=lambda upload: upload.num_bytes)
            self.used_bytes -= 2 * largest.num_bytes
            largest.num_bytes = 0
            self._uploads.pop(largest)()

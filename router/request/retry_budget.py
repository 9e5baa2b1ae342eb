"""How many workers may die under one request."""

from collections.abc import Container
from typing import NamedTuple

from router.workers.fleet import WorkerHandle

MAX_LOST_WORKERS = 2
# A request that has gone on answering for this long did not cause the last death.
FORGIVE_SECONDS = 60.0
# Longer than any gap between a live worker's reports.
_GONE_SECONDS = 3.0


class _Loss(NamedTuple):
    worker_id: str
    domain: str
    is_proven: bool
    """If not, only its connection is known to have failed."""


class RetryBudget:
    """Counts the workers that died while computing one request, so that it cannot kill a third.

    Called only by its `RequestLifecycle`. A loss that the request cannot have caused is not
    counted.
    """

    def __init__(self) -> None:
        self._losses: list[_Loss] = []
        self._recovered_at: float | None = None

    @property
    def is_spent(self) -> bool:
        return len(self._losses) >= MAX_LOST_WORKERS

    @property
    def is_whole(self) -> bool:
        return not self._losses

    def charge(self, worker: WorkerHandle, computed_seconds: float) -> None:
        """Not for a drain, a failure domain's second rank, or a worker that was gone already."""
        domain = worker.hello.failure_domain or worker.id
        is_repeat = any(
            loss.domain == domain and loss.worker_id != worker.id for loss in self._losses
        )
        was_gone = worker.silent_seconds > computed_seconds + _GONE_SECONDS
        if not (worker.is_draining or is_repeat or was_gone):
            self._losses.append(_Loss(worker.id, domain, bool(worker.fault)))
            self._recovered_at = None

    def refund(self, live_ids: Container[str]) -> None:
        """An id changes with every start, so a worker that is back under its own never died."""
        self._losses = [
            one for one in self._losses if one.is_proven or one.worker_id not in live_ids
        ]

    def note_progress(self, now: float) -> None:
        if self._recovered_at is None:
            self._recovered_at = now
        elif now - self._recovered_at >= FORGIVE_SECONDS:
            self._losses.clear()

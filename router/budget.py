"""How many workers may die under one request."""

from router.fleet import Worker

MAX_LOST_WORKERS = 2
# A request that has gone on answering for this long did not cause the last death.
FORGIVE_SECONDS = 60.0


class RetryBudget:
    def __init__(self) -> None:
        self._losses: list[tuple[str, str]] = []
        self._recovered_at: float | None = None

    @property
    def is_spent(self) -> bool:
        return len(self._losses) >= MAX_LOST_WORKERS

    @property
    def is_whole(self) -> bool:
        return not self._losses

    def charge(self, worker: Worker) -> None:
        """A drain is nobody's fault, and the ranks of one failure domain die as one."""
        domain = worker.hello.failure_domain or worker.id
        is_repeat = any(lost == domain and name != worker.id for lost, name in self._losses)
        if not (worker.is_draining or is_repeat):
            self._losses.append((domain, worker.id))
            self._recovered_at = None

    def note_progress(self, now: float) -> None:
        if self._recovered_at is None:
            self._recovered_at = now
        elif now - self._recovered_at >= FORGIVE_SECONDS:
            self._losses.clear()

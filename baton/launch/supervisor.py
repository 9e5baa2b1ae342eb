"""The one restart loop, for local processes and for workers on Ray.

A node's data-parallel ranks and the store's master have none: when one dies their command exits,
and this loop or Kubernetes starts the whole of it again.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from cluster_api.errors import UserError


class Supervised(ABC):
    """A part of a cluster that can be started again. Only the launcher's main thread calls it."""

    name: str
    started_at = 0.0
    _backoff_seconds = 0.0
    """The least time from one start to the next."""

    def start(self) -> None:
        self._launch()
        self.started_at = time.monotonic()

    def restart_if_due(self) -> str | None:
        """Start it again if it has exited and its backoff has passed. Says why it exited."""
        age = time.monotonic() - self.started_at
        if not self.has_exited or age < self._backoff_seconds:
            return None
        reason = self.explain_exit()
        self._prepare_restart(age)
        self.start()
        return reason

    @property
    @abstractmethod
    def has_exited(self) -> bool: ...

    @abstractmethod
    def explain_exit(self) -> str: ...

    @abstractmethod
    def _launch(self) -> None: ...

    @abstractmethod
    def _prepare_restart(self, age_seconds: float) -> None:
        """Clear away what the last run left, and choose the next backoff."""


def require_running(parts: Iterable[Supervised]) -> None:
    """For a cluster that is starting, where an exit is an error. Raises UserError."""
    for part in parts:
        if part.has_exited:
            raise UserError(part.explain_exit())


def restart_exited(parts: Iterable[Supervised]) -> Iterator[str]:
    """Yields a line for each part that it restarts."""
    for part in parts:
        if reason := part.restart_if_due():
            yield f"Restarting after an exit: {reason}"

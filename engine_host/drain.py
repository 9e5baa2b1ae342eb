"""When a draining worker may exit. The routers move its streams; it only waits for them."""

from collections.abc import Sequence
from dataclasses import dataclass

from engine_host.session import RouterSession

# After the deadline, for suspended streams to be pulled.
GRACE_SECONDS = 3.0


@dataclass(frozen=True)
class Drain:
    deadline: float

    def is_overdue(self, now: float) -> bool:
        """Whatever still runs must be suspended, with or without a place to go."""
        return now >= self.deadline

    def is_over(self, now: float, sessions: Sequence[RouterSession], is_flushing: bool) -> bool:
        is_needed = is_flushing or not all(session.is_dismissed for session in sessions)
        return not is_needed or now >= self.deadline + GRACE_SECONDS

"""The prompts that a worker has been given, in the order in which its step policy takes them."""

from dataclasses import dataclass
from operator import attrgetter

# As on the workers: each token computed since a prompt came counts this much off its remainder.
_AGEING = 0.25


@dataclass(slots=True, eq=False)
class PendingPrefill:
    priority: int
    position: int
    end: int
    num_waited_tokens: int = 0
    """What its worker has computed since it came."""

    @property
    def rank(self) -> tuple[int, float]:
        """The lowest is computed first."""
        return self.priority, self.end - self.position - _AGEING * self.num_waited_tokens


def advance(prefills: list[PendingPrefill], num_tokens: int) -> None:
    """Reports do not say whose tokens a step computed, so they go to the prompts in order."""
    num_left = num_tokens
    for prefill in sorted(prefills, key=attrgetter("rank")):
        count = min(num_left, prefill.end - prefill.position)
        prefill.position += count
        prefill.num_waited_tokens += num_tokens
        num_left -= count

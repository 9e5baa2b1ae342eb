"""Where states are kept, and which go first."""

from collections.abc import Iterable
from enum import Enum
from typing import Protocol


class Reason(Enum):
    ANSWER_END = "answer_end"
    PROMPT_END = "prompt_end"
    CHECKPOINT = "checkpoint"
    SHARED_PREFIX = "shared_prefix"
    INTERVAL = "interval"

    @property
    def is_of_one_turn(self) -> bool:
        return self in (Reason.ANSWER_END, Reason.PROMPT_END)


class Retained(Protocol):
    used_at: float
    is_superseded: bool


def plan_cuts(
    num_prompt_tokens: int, checkpoints: Iterable[int], interval_tokens: int
) -> dict[int, Reason]:
    """The prompt positions at which a request keeps its state. The last token is never fed."""
    last = num_prompt_tokens - 1
    intervals = range(interval_tokens, last, interval_tokens) if interval_tokens else ()
    cuts = dict.fromkeys(intervals, Reason.INTERVAL)
    cuts[last] = Reason.PROMPT_END
    cuts.update(dict.fromkeys(checkpoints, Reason.CHECKPOINT))
    return {position: reason for position, reason in cuts.items() if 0 < position <= last}


def eviction_rank(snapshot: Retained) -> tuple[bool, float]:
    """Lowest goes first."""
    return not snapshot.is_superseded, snapshot.used_at

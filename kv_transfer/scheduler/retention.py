"""Where states are kept, and what each is worth."""

from collections.abc import Iterable
from enum import Enum
from math import log2

from cluster_api.keys import CHUNK_TOKENS, floor_to_chunk

# K3's per-request messages and the assistant's opener follow the history.
_MAX_TAIL_TOKENS = 256
# In the ladder's steps: just short of where Claude Code's tools and its system prompt mostly end.
_PREAMBLE_STEPS = 15 / 16, 7 / 4


class Reason(Enum):
    ANSWER_END = "answer_end"
    PROMPT_END = "prompt_end"
    HANDED_OFF = "handed_off"
    HISTORY_END = "history_end"
    NEAR_END = "near_end"
    CHECKPOINT = "checkpoint"
    SHARED_PREFIX = "shared_prefix"
    INTERVAL = "interval"
    PREAMBLE = "preamble"

    @property
    def is_rung(self) -> bool:
        return self in (Reason.INTERVAL, Reason.PREAMBLE)

    @property
    def is_of_one_turn(self) -> bool:
        return not (self.is_rung or self in (Reason.CHECKPOINT, Reason.SHARED_PREFIX))

    @property
    def chance(self) -> float:
        return _CHANCES[self]


# Roughly how likely a request is to resume just there. Only the ratios matter.
_CHANCES = {
    Reason.ANSWER_END: 1.0,
    Reason.PROMPT_END: 0.25,
    Reason.HANDED_OFF: 0.02,  # the decode worker has it too
    Reason.HISTORY_END: 0.25,
    Reason.NEAR_END: 0.125,
    Reason.CHECKPOINT: 0.5,
    Reason.SHARED_PREFIX: 0.25,
    Reason.INTERVAL: 0.02,
    Reason.PREAMBLE: 0.5,  # it stands in for a checkpoint, and serves any later turn
}


def plan_rungs(num_prompt_tokens: int, min_tokens: int) -> list[int]:
    """Up to seven even steps of a prompt, for agents that rewrite the middle of their history.

    A power of two apart, so that the rungs of a growing session stay where they are.
    """
    last = num_prompt_tokens - 1
    step = max(min_tokens, 1 << max(last.bit_length() - 3, 0))
    return list(range(step, last, step)) if min_tokens else []


def plan_loose_rungs(num_prompt_tokens: int, min_tokens: int) -> dict[int, Reason]:
    """In order, with two in place of the lowest: a rewritten history mostly leaves only a preamble.

    That is an agent's tools, or those and its system prompt. Token ids mark neither end.
    """
    preamble = (int(min_tokens * num_steps) for num_steps in _PREAMBLE_STEPS)
    rungs = {rung: Reason.PREAMBLE for rung in preamble if 0 < rung < num_prompt_tokens - 1}
    ladder = plan_rungs(num_prompt_tokens, min_tokens)
    return rungs | {rung: Reason.INTERVAL for rung in ladder if rung > min_tokens}


def plan_cuts(
    num_prompt_tokens: int,
    checkpoints: Iterable[int],
    interval_tokens: int,
    ladder_min_tokens: int = 0,
    near_end_min_tokens: int = 0,
) -> dict[int, Reason]:
    """The prompt positions at which a request keeps its state. The last token is never fed."""
    last = num_prompt_tokens - 1
    intervals = range(interval_tokens, last, interval_tokens) if interval_tokens else ()
    rungs = plan_rungs(num_prompt_tokens, ladder_min_tokens)
    cuts = dict.fromkeys([*intervals, *rungs], Reason.INTERVAL)
    asked = sorted(position for position in checkpoints if position < last)
    cuts.update(dict.fromkeys(asked, Reason.CHECKPOINT))
    if asked and last - asked[-1] <= _MAX_TAIL_TOKENS:
        cuts[asked[-1]] = Reason.HISTORY_END
    elif 0 < near_end_min_tokens <= last:
        # Nothing marks the end of the history, but that is where the next prompt often parts.
        cuts.setdefault(floor_to_chunk(last - CHUNK_TOKENS), Reason.NEAR_END)
    cuts[last] = Reason.PROMPT_END
    return {position: reason for position, reason in cuts.items() if position > 0}


def log_worth(chance: float, num_saved_tokens: int, num_blocks: int) -> float:
    """log2 of the expected seconds saved per byte, up to a constant.

    Seconds are in proportion to the tokens since the state before it, and bytes to the blocks that
    no other snapshot holds.
    """
    return log2(chance * num_saved_tokens / max(num_blocks, 1))

"""How far apart two answers to one prompt are. `baton verify` and the canaries both judge by it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from cluster_api.proto.worker_pb2 import Canary

NUM_ALTERNATIVES = 20
"""How many logprobs to ask for at each step: vLLM's default limit."""


class TokenLogprobs(NamedTuple):
    token_id: int
    logprobs: Mapping[int, float]
    """Of that token, and of the likeliest ones."""


@dataclass(frozen=True)
class Difference:
    num_equal_tokens: int
    max_error: float
    """Over the chosen tokens' logprobs, and the lead of one token over another that was chosen."""
    rms_error: float
    """Over every logprob. In 16 bits it is far steadier than a maximum."""


def compare_logprobs(first: Sequence[TokenLogprobs], second: Sequence[TokenLogprobs]) -> Difference:
    """Compares up to the step at which the answers part, since later steps follow other tokens.

    A NaN, or an answer that is cut short, is infinitely far from any other.
    """
    num_equal = 0
    chosen: list[float] = []
    listed: list[float] = []
    for ours, theirs in zip(first, second, strict=False):
        for one, other in ((ours, theirs), (theirs, ours)):
            value = other.logprobs.get(one.token_id, -math.inf)
            lead = other.logprobs[other.token_id] - value
            chosen += [abs(one.logprobs[one.token_id] - value), lead]
        listed += _errors(ours.logprobs, theirs.logprobs)
        if ours.token_id != theirs.token_id:
            break
        num_equal += 1
    else:
        if len(first) != len(second):
            return Difference(num_equal, math.inf, math.inf)
    if any(map(math.isnan, chosen + listed)):
        return Difference(num_equal, math.inf, math.inf)
    rms = math.sqrt(fmean(error * error for error in listed)) if listed else 0.0
    return Difference(num_equal, max(chosen, default=0.0), rms)


def compare_canaries(first: Canary, second: Canary) -> Difference:
    def steps(canary: Canary) -> list[TokenLogprobs]:
        return [
            TokenLogprobs(step.token_ids[0], dict(zip(step.token_ids, step.values, strict=True)))
            for step in canary.steps
        ]

    return compare_logprobs(steps(first), steps(second))


def _errors(ours: Mapping[int, float], theirs: Mapping[int, float]) -> list[float]:
    """A token that only one side lists is, on the other, at most as likely as its last."""
    shared = [(value, theirs[token]) for token, value in ours.items() if token in theirs]
    errors = [0.0 if one == other else one - other for one, other in shared]  # both may be -inf
    for one, other in ((ours, theirs), (theirs, ours)):
        # A forced token is listed however unlikely it is, so it marks no end of the list.
        last = sorted(other.values())[len(other) > NUM_ALTERNATIVES]
        errors += [max(one[token] - last, 0.0) for token in one if token not in other]
    return errors

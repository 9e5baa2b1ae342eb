"""Judging a worker's answer to the canary prompt."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cluster_api.logprobs import compare_canaries
from cluster_api.proto.worker_pb2 import Canary

# For float32, and for any run that repeats the arithmetic of the first.
_EXACT_TOLERANCE = 0.01
# In 16 bits, a result depends on what shared its batch, and rounding may pick another expert.
# These three bound the RMS error.
_NOISE_MULTIPLE = 3.0
_MIN_LIMIT = 0.25
_UNMEASURED_LIMIT = 0.75


@dataclass(eq=False)
class CanaryCamp:
    """The workers of one group whose first canaries agree. A sound group is one camp."""

    canary: Canary
    """Its first member's, which stands for all: a vote then costs the same at any size."""
    size: int = 0


def fixed_tolerance(traits: Mapping[str, str]) -> float | None:
    """None where rounding is large enough that it must be measured."""
    is_wide = traits.get("dtype") == "float32" and not traits.get("quantization")
    return _EXACT_TOLERANCE if is_wide else None


def agree(first: Canary, second: Canary, tolerance: float | None, noise: float = 0.0) -> bool:
    """With no tolerance, they are held to the largest noise that either or the caller knows."""
    difference = compare_canaries(first, second)
    if tolerance is not None:
        return difference.max_error <= tolerance
    noise = max(noise, first.noise, second.noise)
    limit = max(_MIN_LIMIT, _NOISE_MULTIPLE * noise) if noise else _UNMEASURED_LIMIT
    return difference.rms_error <= limit


def judge(
    latest: Canary,
    own_first: Canary,
    own_camp: CanaryCamp,
    camps: Sequence[CanaryCamp],
    tolerance: float | None,
) -> str:
    """What is wrong with `latest`, or nothing. Two workers alone cannot outvote each other."""
    if any(math.isnan(value) for step in latest.steps for value in step.values):
        return "its canary held NaN"
    is_exact = tolerance is None and latest.ran_alone and own_first.is_repeatable
    if not agree(latest, own_first, _EXACT_TOLERANCE if is_exact else tolerance):
        return "its canary has changed since it started"
    others = [(camp.canary, camp.size - (camp is own_camp)) for camp in camps]
    num_voters = 1 + sum(size for _, size in others)
    dissenters = [
        (canary, size)
        for canary, size in others
        if size and not agree(latest, canary, tolerance, own_first.noise)
    ]
    if 2 * sum(size for _, size in dissenters) > num_voters:
        for one, _ in dissenters:
            if 2 * sum(n for other, n in dissenters if agree(one, other, tolerance)) > num_voters:
                return "its canary differs from most of its group's"
    return ""

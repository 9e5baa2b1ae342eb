"""Judging a worker's answer to the canary prompt."""

import math
from collections.abc import Mapping

from cluster_api.logprobs import compare_canaries
from cluster_api.proto.worker_pb2 import Canary

# For float32, and for any run that repeats the arithmetic of the first.
_EXACT_TOLERANCE = 0.01
# In 16 bits, a result depends on what shared its batch, and rounding may pick another expert.
# These three bound the RMS error.
_NOISE_MULTIPLE = 3.0
_MIN_LIMIT = 0.25
_UNMEASURED_LIMIT = 0.75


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


def judge(latest: Canary, own_first: Canary, peers: list[Canary], tolerance: float | None) -> str:
    """What is wrong with `latest`, or nothing. Two workers alone cannot outvote each other."""
    if any(math.isnan(value) for step in latest.steps for value in step.values):
        return "its canary held NaN"
    is_exact = tolerance is None and latest.ran_alone and own_first.is_repeatable
    if not agree(latest, own_first, _EXACT_TOLERANCE if is_exact else tolerance):
        return "its canary has changed since it started"
    dissenters = [peer for peer in peers if not agree(latest, peer, tolerance, own_first.noise)]
    for dissenter in dissenters:
        if 2 * sum(agree(dissenter, other, tolerance) for other in dissenters) > len(peers) + 1:
            return "its canary differs from most of its group's"
    return ""

"""Judging a worker's answer to the canary prompt."""

import math
from collections.abc import Mapping

from cluster_api.proto.worker_pb2 import Canary

_FLOAT32_TOLERANCE = 0.01
# In 16 bits, a result depends on what shared its batch, and rounding may pick another expert.
_NARROW_TOLERANCE = 0.5


def default_tolerance(traits: Mapping[str, str]) -> float:
    is_wide = traits.get("dtype") == "float32" and not traits.get("quantization")
    return _FLOAT32_TOLERANCE if is_wide else _NARROW_TOLERANCE


def agree(first: Canary, second: Canary, tolerance: float) -> bool:
    """Where two tokens are nearly tied, either may win, and the comparison ends there."""
    for ours, theirs in zip(first.steps, second.steps, strict=False):
        for one, other in ((ours, theirs), (theirs, ours)):
            known = dict(zip(other.token_ids, other.values, strict=True))
            value = known.get(one.token_ids[0], -math.inf)
            if not max(abs(one.values[0] - value), other.values[0] - value) <= tolerance:
                return False
        if ours.token_ids[0] != theirs.token_ids[0]:
            return True
    return len(first.steps) == len(second.steps)


def judge(latest: Canary, own_first: Canary, peers: list[Canary], tolerance: float) -> str:
    """What is wrong with `latest`, or nothing. Two workers alone cannot outvote each other."""
    if any(math.isnan(value) for step in latest.steps for value in step.values):
        return "its canary held NaN"
    if not agree(latest, own_first, tolerance):
        return "its canary has changed since it started"
    dissenters = [peer for peer in peers if not agree(latest, peer, tolerance)]
    for dissenter in dissenters:
        if 2 * sum(agree(dissenter, other, tolerance) for other in dissenters) > len(peers) + 1:
            return "its canary differs from most of its group's"
    return ""

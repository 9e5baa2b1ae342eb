"""How many fully loaded workers each pool's traffic would take.

The signals come from workers' reports, which every router gets alike, so replicas agree. Each is
averaged over a whole pool, and so outlives a worker that leaves or changes its role.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cluster_api.proto.worker_pb2 import Hello, Load, Step

SIGNALS = {"prefill": ("compute", "backlog"), "decode": ("streams", "memory", "inter_token")}
_MAX_FACTOR = 2.0
_STEP_WEIGHT = 0.1


class ScalingTargets(NamedTuple):
    """With no targets set, a backlog should clear in ten seconds, and any pace will do."""

    first_token_seconds: float = 10.0
    inter_token_seconds: float = math.inf


class Intake(NamedTuple):
    """This router's requests: two counts since the last reading, and its queue now."""

    num_arrived: int
    num_refused: int
    num_queued: int


class Demand(NamedTuple):
    num_workers: float
    signal: str


@dataclass
class StepTally:
    """One rank's steps since the last reading, and what they have taught about its speed."""

    prefill_seconds: float = 0.0
    paced_seconds: float = 0.0
    """Decoding time, each step weighted by the share of the inter-token target that it used."""
    seconds_per_prefill_token: float = 0.0
    lone_step_seconds: float = 0.0
    """A step with one stream: the part of the inter-token time that more workers cannot cut."""

    def add(self, step: Step, inter_token_target: float, count: int = 1) -> None:
        """For `count` steps like this one. They are one timing, so it is averaged in once."""
        seconds, num_prefill, num_decodes = step.seconds, step.num_prefill_tokens, step.num_decodes
        if num_prefill:
            self.prefill_seconds += count * seconds * num_prefill / (num_prefill + num_decodes)
            self.seconds_per_prefill_token = _blend(
                self.seconds_per_prefill_token, seconds / (num_prefill + num_decodes)
            )
        elif num_decodes == 1:
            self.lone_step_seconds = _blend(self.lone_step_seconds, seconds)
        room = inter_token_target - self.lone_step_seconds
        if num_decodes and room > 0:
            used = max(0.0, seconds - self.lone_step_seconds) / room
            self.paced_seconds += count * seconds * min(used, num_decodes)


class Reading(NamedTuple):
    hello: Hello
    load: Load
    steps: StepTally
    num_group_ranks: int


class DemandMeter:
    def __init__(self, targets: ScalingTargets, window_seconds: float) -> None:
        self._targets, self._window_seconds = targets, window_seconds
        self.averages = {(role, name): 0.0 for role, names in SIGNALS.items() for name in names}
        self._num_arrived = self._num_refused = self._queue_ratio = 0.0

    def update(
        self, readings: Sequence[Reading], seconds: float, intake: Intake
    ) -> dict[str, Demand]:
        """Takes in the last `seconds`, and empties each reading's tally."""
        sums: dict[tuple[str, str], float] = defaultdict(float)
        for reading in readings:
            for name, value in self._signals(reading, seconds).items():
                sums[reading.hello.role, name] += value / reading.num_group_ranks
            reading.steps.prefill_seconds = reading.steps.paced_seconds = 0.0
        kept = math.exp(-seconds / self._window_seconds)
        for key, average in self.averages.items():
            self.averages[key] = kept * average + (1 - kept) * sums[key]
        loads = [reading.load for reading in readings if reading.hello.role == "decode"]
        num_placed = sum(load.num_running + load.num_waiting for load in loads)
        self._queue_ratio += (1 - kept) * (
            min(intake.num_queued / max(num_placed, 1), _MAX_FACTOR) - self._queue_ratio
        )
        self._num_arrived = kept * self._num_arrived + intake.num_arrived
        self._num_refused = kept * self._num_refused + intake.num_refused
        # Workers see nothing of what the router refuses or holds back.
        admitted_share = 1 - self._num_refused / max(self._num_arrived, 1)
        factor = min(_MAX_FACTOR, (1 + self._queue_ratio) / max(admitted_share, 1 / _MAX_FACTOR))
        return {
            role: max(Demand(factor * self.averages[role, name], name) for name in names)
            for role, names in SIGNALS.items()
        }

    def _signals(self, reading: Reading, seconds: float) -> dict[str, float]:
        hello, load, steps, _ = reading
        num_requests = load.num_running + load.num_waiting
        if hello.role == "prefill":
            backlog_seconds = load.num_pending_prefill_tokens * steps.seconds_per_prefill_token
            return {
                "compute": steps.prefill_seconds / seconds,
                # One prompt cannot use a second worker, however long it is.
                "backlog": min(backlog_seconds / self._targets.first_token_seconds, num_requests),
            }
        # Until the batch is full, a request that waits is waiting for its prefill.
        num_streams = num_requests if load.num_running >= hello.max_running else load.num_running
        return {
            "streams": num_streams / max(hello.max_running, 1),
            "memory": load.used_bytes / max(load.capacity_bytes, 1),
            "inter_token": steps.paced_seconds / seconds,
        }


def _blend(average: float, value: float) -> float:
    return average + _STEP_WEIGHT * (value - average) if average else value

"""How long a request may wait, and what it is told when it cannot."""

from collections.abc import Sequence

from cluster_api.config.admission import AdmissionConfig
from cluster_api.proto.generation_pb2 import Error
from router.scheduling.types import Plan, WorkerView

# Predictions err, so a request is admitted to meet this share of its target.
_MARGIN = 0.8
# A prompt that is too long to meet the target at all may still wait this share of it.
_MIN_WAIT_SHARE = 0.25
_LATENESS_GAIN = 0.2
_MAX_RETRY_SECONDS = 60.0


class WaitLimit:
    """How long a request may wait and still meet the first-token target.

    A plan cannot know what will join its worker later, so first tokens run late under load. This
    learns by how much, and takes that off the limit. Called only by the `Dispatcher`.
    """

    def __init__(self, config: AdmissionConfig) -> None:
        self._target, self._most = config.first_token_seconds, config.max_queue_seconds
        self._late_seconds = 0.0

    def observe(self, late_seconds: float) -> None:
        """A first token came this long after its plan said."""
        if self._target is not None:
            bounded = min(max(late_seconds, 0.0), self._target / 2)
            self._late_seconds += _LATENESS_GAIN * (bounded - self._late_seconds)

    def seconds(self, plan: Plan, is_outnumbered: bool) -> float:
        """How long it may wait for others, in the router and on its worker together."""
        if (target := self._target) is None:
            return self._most
        # A flooding tenant keeps the wait at the usual limit, so the others get a longer one.
        if is_outnumbered or not plan.is_measured:
            return min(self._most, target)
        own = plan.first_token_seconds - plan.wait_seconds + self._late_seconds
        return min(self._most, max(_MARGIN * target - own, _MIN_WAIT_SHARE * target))


def drain_seconds(plan: Plan, num_output_tokens: int, workers: Sequence[WorkerView]) -> float:
    """How long the whole cluster needs to make room for one more request like this."""
    decoders = _decoders(workers)
    seconds = plan.compute_seconds / (len(workers) - len(decoders) or len(decoders))
    if plan.has_room:
        return seconds
    tokens_per_second = sum(worker.num_streams / worker.token_gap_seconds for worker in decoders)
    return max(seconds, num_output_tokens / tokens_per_second)


def overloaded(why: str, retry_seconds: float) -> Error:
    return Error(
        code=Error.OVERLOADED,
        message=f"the cluster is at capacity: {why}",
        retry_after_seconds=min(_MAX_RETRY_SECONDS, max(1.0, retry_seconds)),
    )


def unplaceable(num_tokens: int, workers: Sequence[WorkerView]) -> Error:
    limits = [worker.max_tokens for worker in _decoders(workers)]
    if not limits:
        return Error(code=Error.UNAVAILABLE, message="no decode worker is ready")
    message = f"{num_tokens} tokens leave no room in a context of {max(limits)}"
    return Error(code=Error.INVALID, message=message)


def _decoders(workers: Sequence[WorkerView]) -> Sequence[WorkerView]:
    return [worker for worker in workers if worker.role == "decode"] or workers

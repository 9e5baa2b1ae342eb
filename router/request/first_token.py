"""What a request's first token cost: the reuse and the timing that go out with it."""

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import PullResult


class FirstTokenStats:
    """Collects one request's reuse and timing, and puts them on its first token's output only."""

    def __init__(self, request: pb.GenerateRequest, now: float) -> None:
        self._num_prompt_tokens = len(request.packed_token_ids) // 4
        self._arrived_at = self._placed_at = now
        self._timing = pb.Timing()
        self._prefill_reuse: pb.Reuse | None = None
        self._miss_reason = ""
        self._is_sent = False

    def on_placed(self, now: float) -> None:
        self._placed_at = now
        self._timing = pb.Timing(queue_seconds=now - self._arrived_at)

    def on_prefilled(self, reuse: pb.Reuse, now: float) -> None:
        """A second prefill may find what the first one computed, which is not cached."""
        self._timing.prefill_seconds, earlier = now - self._placed_at, self._prefill_reuse
        if earlier is None or reuse.num_cached_tokens < earlier.num_cached_tokens:
            self._prefill_reuse = reuse

    def on_pull(self, result: PullResult) -> None:
        self._timing.transfer_seconds += result.seconds
        if result.is_given_up:
            self._miss_reason = "pool_miss" if result.source == pb.Reuse.POOL else "pull_failed"

    def stamp(self, output: pb.Output) -> None:
        """What the decode worker resumed from is not cached if the prefill worker computed it."""
        if self._is_sent:
            output.ClearField("reuse")
        elif output.token_ids:
            self._is_sent, reuse, earlier = True, output.reuse, self._prefill_reuse
            if earlier is not None:
                moved_bytes = reuse.moved_bytes + earlier.moved_bytes
                is_earlier = earlier.num_cached_tokens <= reuse.num_cached_tokens
                if is_earlier and reuse.miss_reason != "pull_failed":
                    reuse.CopyFrom(earlier)
                reuse.moved_bytes = moved_bytes
            reuse.miss_reason = self._miss_reason or reuse.miss_reason
            reuse.num_cached_tokens = min(reuse.num_cached_tokens, self._num_prompt_tokens)
            output.timing.CopyFrom(self._timing)

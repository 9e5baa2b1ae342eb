"""Suspending a stream so that another worker can take it, and resuming one."""

from cluster_api.proto import generation_pb2 as pb
from engine_host.engine import InferenceEngine
from engine_host.roles import EngineAttempt, FeedPlan


class DecodeRole:
    """Serves the attempts that generate an answer. See `AttemptRole` for its threads.

    A suspended stream reports every token that it sampled and leaves the last one unfed, so its
    successor continues with no token lost or repeated.
    """

    is_streaming = True

    def __init__(self, engine: InferenceEngine) -> None:
        self._engine = engine

    def plan(self, num_prompt_tokens: int, num_output_tokens: int) -> FeedPlan:
        """A resumed stream takes its earlier outputs as its own."""
        return FeedPlan(num_prompt_tokens, num_output_tokens, is_answer_wanted=True)

    def start(self, attempt: EngineAttempt) -> None:
        self._engine.add_request(attempt.prepared.request, attempt.prepared.state)

    def suspend(self, attempt: EngineAttempt) -> bool:
        request = attempt.prepared.request
        if attempt.length_limit:
            return True
        if not (request.num_computed_tokens and attempt.has_answered):
            return False
        # Ending by length leaves the last token unfed, which is the state a successor needs.
        limit = request.num_prompt_tokens + request.max_tokens
        attempt.length_limit = min(limit, self._engine.max_context_tokens)
        self._engine.stop_early(request.request_id)
        return True

    def amend(self, attempt: EngineAttempt, output: pb.Output) -> None:
        is_early = len(attempt.prepared.state.keys) < attempt.length_limit
        if output.finish == pb.FINISH_LENGTH and is_early:
            output.finish = pb.FINISH_SUSPENDED

"""The handoff: compute a prompt for another worker, and offer it in parts as it is computed."""

from cluster_api.keys import floor_to_chunk
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import PullResult
from engine_host.engine import InferenceEngine
from engine_host.roles import EngineAttempt, FeedPlan
from kv_transfer.scheduler.interfaces import EngineRequest, SnapshotObserver
from kv_transfer.scheduler.request_state import RequestSnapshotState


class PrefillRole(SnapshotObserver):
    """Serves the attempts that have an export lease. See `AttemptRole` for its threads.

    Its parts cover the rows that the decode worker lacks, up to the last token, in order and once
    each. It gives no token to the router: the decode worker samples them all.
    """

    is_streaming = False

    def __init__(self, engine: InferenceEngine) -> None:
        self._engine, self._snapshots = engine, engine.snapshots

    def plan(self, num_prompt_tokens: int, num_output_tokens: int) -> FeedPlan:
        """The decode worker feeds the last token. Feeding it twice would corrupt the state."""
        return FeedPlan(num_prompt_tokens + num_output_tokens - 1, 0, is_answer_wanted=False)

    def start(self, attempt: EngineAttempt) -> pb.Output | None:
        request, state = attempt.prepared.request, attempt.prepared.state
        lease_id, key = state.export_lease_id, attempt.prepared.prefix_key
        attempt.session.lease_ids.add(lease_id)
        if not self._snapshots.offer_parked(lease_id, key, state.next_offered_row):
            self._engine.add_request(request, state)
            return None
        if state.pull is not None:
            pulls = attempt.session.report.pulls
            pulls.add(attempt_id=request.request_id, outcome=PullResult.UNNEEDED)
        state.reuse = pb.Reuse(num_cached_tokens=request.num_tokens, source=pb.Reuse.LOCAL)
        return pb.Output(request_id=request.request_id, finish=pb.FINISH_LENGTH)

    def on_leased_chunk(
        self, request: EngineRequest, state: RequestSnapshotState, end: int
    ) -> None:
        """Offer what this step completes, so that the peer pulls while the rest is computed."""
        num_tokens = request.num_prompt_tokens
        end = min(end, num_tokens)  # speculation pads a one-token chunk
        rows = range(state.next_offered_row, end if end == num_tokens else floor_to_chunk(end))
        if rows:
            self._snapshots.offer_rows(request.request_id, rows, num_tokens)
            state.next_offered_row = rows.stop

    def suspend(self, attempt: EngineAttempt) -> bool:
        return False

    def amend(self, attempt: EngineAttempt, output: pb.Output) -> None:
        del output.token_ids[:]

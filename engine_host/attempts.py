"""The attempts in one engine, and whose reports their outputs go to."""

from dataclasses import dataclass

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import PullResult
from cluster_api.tokens import is_bare
from engine_host import metrics
from engine_host.session import RouterSession
from engine_host.traces import AttemptTrace
from engine_host.vllm_adapter.engine import VllmEngine
from engine_host.vllm_adapter.requests import PreparedRequest
from kv_transfer.scheduler.request_state import RequestSnapshotState


@dataclass
class _EngineAttempt:
    session: RouterSession
    turn: RequestSnapshotState
    is_prefill: bool
    trace: AttemptTrace
    has_answered: bool = False
    length_limit: int = 0
    """Once suspended: the length, prompt included, at which it would really have ended."""


class EngineAttempts:
    """For the engine's thread only."""

    def __init__(self, engine: VllmEngine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self._attempts: dict[str, _EngineAttempt] = {}

    def of_session(self, session: RouterSession) -> list[str]:
        return [i for i, attempt in self._attempts.items() if attempt.session is session]

    def submit(self, session: RouterSession, prepared: PreparedRequest) -> None:
        request, turn = prepared.request, prepared.turn
        is_prefill, trace = bool(turn.export_lease_id), AttemptTrace(prepared.origin, turn)
        self._attempts[request.request_id] = _EngineAttempt(session, turn, is_prefill, trace)
        if is_prefill:
            session.lease_ids.add(turn.export_lease_id)
            if self._scheduler.export(turn.export_lease_id, prepared.prefix_key):
                if turn.pull is not None:
                    session.report.pulls.add(
                        attempt_id=request.request_id, outcome=PullResult.UNNEEDED
                    )
                turn.reuse = pb.Reuse(num_cached_tokens=request.num_tokens, source=pb.Reuse.LOCAL)
                self.deliver(pb.Output(request_id=request.request_id, finish=pb.FINISH_LENGTH))
                return
        self._scheduler.add_turn(request, turn)
        self._engine.core.add_request(request)

    def abort(self, attempt_id: str) -> None:
        if attempt := self._attempts.pop(attempt_id, None):
            attempt.trace.end(None)
            self._engine.core.abort_requests([attempt_id])

    def suspend(self, attempt_id: str) -> None:
        attempt, request = self._attempts.get(attempt_id), self._scheduler.requests.get(attempt_id)
        if attempt is None or request is None or attempt.length_limit:
            return
        if attempt.is_prefill or not request.num_computed_tokens or not attempt.has_answered:
            self._engine.core.abort_requests([attempt_id])
            self.deliver(pb.Output(request_id=attempt_id, finish=pb.FINISH_SUSPENDED))
        else:
            # Ending by length leaves the last token unfed, which is the state a successor needs.
            limit = request.num_prompt_tokens + request.max_tokens
            attempt.length_limit = min(limit, self._scheduler.max_model_len)
            num_sampled = request.num_output_tokens + max(1, request.num_output_placeholders)
            request.max_tokens = min(request.max_tokens, num_sampled)

    def deliver(self, output: pb.Output) -> None:
        attempt = self._attempts.get(output.request_id)
        if attempt is None:
            return
        if attempt.has_answered and not attempt.is_prefill and is_bare(output):
            # A report covers one step, so no earlier output of this attempt is in it.
            tokens = attempt.session.report.tokens
            tokens.request_ids.append(output.request_id)
            tokens.token_ids.append(output.token_ids[0])
            return
        if not attempt.has_answered and output.finish != pb.FINISH_SUSPENDED:
            attempt.has_answered = True
            output.reuse.CopyFrom(attempt.turn.reuse)
            if not attempt.turn.is_probe:
                metrics.record_reuse(output.reuse)
        if attempt.is_prefill:
            del output.token_ids[:]
        if output.finish == pb.FINISH_LENGTH and len(attempt.turn.keys) < attempt.length_limit:
            output.finish = pb.FINISH_SUSPENDED
        if output.finish:
            del self._attempts[output.request_id]
            attempt.trace.end(output)
        attempt.session.report.outputs.append(output)

    def deliver_pull(self, result: PullResult) -> None:
        metrics.record_pull(result)
        if attempt := self._attempts.get(result.attempt_id):
            attempt.session.report.pulls.append(result)
            attempt.trace.on_pull(result)

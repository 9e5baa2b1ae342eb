"""The attempts in one engine, and whose reports their outputs go to."""

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Export, PullResult
from cluster_api.tokens import is_bare
from engine_host import metrics
from engine_host.engine import InferenceEngine
from engine_host.roles import EngineAttempt, PreparedRequest
from engine_host.session import RouterSession
from engine_host.traces import AttemptTrace


class EngineAttempts:
    """Owns each attempt from its submit to its end, on the engine's thread.

    An attempt ends exactly once: with an output that has a finish reason, or silently by `abort`.
    One that is declined never begins.
    """

    def __init__(self, engine: InferenceEngine) -> None:
        self._engine = engine
        self._attempts: dict[str, EngineAttempt] = {}

    def of_session(self, session: RouterSession) -> list[str]:
        return [i for i, attempt in self._attempts.items() if attempt.session is session]

    def unanswered(self) -> set[str]:
        return {i for i, attempt in self._attempts.items() if not attempt.has_answered}

    def submit(self, session: RouterSession, prepared: PreparedRequest) -> None:
        if (least := prepared.min_resumed_tokens) and self._count_resumable(prepared) < least:
            session.report.declined.append(prepared.request.request_id)
            return
        attempt = EngineAttempt(session, prepared, AttemptTrace(prepared.arrival, prepared.state))
        if pull := prepared.state.pull:
            attempt.max_fallback_tokens = pull.max_fallback_tokens
        self._attempts[prepared.request.request_id] = attempt
        if (output := prepared.role.start(attempt)) is not None:
            self.deliver(output)

    def abort(self, attempt_id: str) -> None:
        if attempt := self._attempts.pop(attempt_id, None):
            attempt.trace.end(None)
            self._engine.abort(attempt_id)

    def suspend(self, attempt_id: str) -> None:
        attempt = self._attempts.get(attempt_id)
        if attempt is None or attempt_id not in self._engine.snapshots.states:
            return
        if not attempt.prepared.role.suspend(attempt):
            self._engine.abort(attempt_id)
            self.deliver(pb.Output(request_id=attempt_id, finish=pb.FINISH_SUSPENDED))

    def deliver(self, output: pb.Output) -> None:
        attempt = self._attempts.get(output.request_id)
        if attempt is None:
            return
        role, state = attempt.prepared.role, attempt.prepared.state
        if attempt.has_answered and role.is_streaming and is_bare(output):
            # A report covers one step, so no earlier output of this attempt is in it.
            tokens = attempt.session.report.tokens
            tokens.request_ids.append(output.request_id)
            tokens.token_ids.append(output.token_ids[0])
            return
        if not attempt.has_answered and output.finish != pb.FINISH_SUSPENDED:
            attempt.has_answered = True
            output.reuse.CopyFrom(state.reuse)
            if not state.is_probe:
                metrics.record_reuse(output.reuse)
        role.amend(attempt, output)
        if output.finish:
            del self._attempts[output.request_id]
            attempt.trace.end(output)
        attempt.session.report.outputs.append(output)

    def deliver_pull(self, result: PullResult) -> None:
        metrics.record_pull(result)
        if attempt := self._attempts.get(result.attempt_id):
            result.is_given_up = result.outcome == PullResult.FAILED and self._is_too_long(attempt)
            attempt.session.report.pulls.append(result)
            attempt.trace.on_pull(result)
            if result.is_given_up:
                self.abort(result.attempt_id)

    def deliver_wanted_rows(self, wanted: Export) -> None:
        if attempt := self._attempts.get(wanted.lease_id):
            attempt.session.report.wanted_rows.append(wanted)

    def _count_resumable(self, prepared: PreparedRequest) -> int:
        keys = prepared.state.keys
        return self._engine.snapshots.count_resumable(keys, len(keys) - 1)

    def _is_too_long(self, attempt: EngineAttempt) -> bool:
        """Whether computing what its pull did not bring would hold up the streams here."""
        request, snapshots = attempt.prepared.request, self._engine.snapshots
        if not attempt.max_fallback_tokens or request.request_id not in snapshots.states:
            return False
        start = snapshots.foresee_start(request, request.num_tokens - 1)
        return request.num_tokens - start.num_tokens > attempt.max_fallback_tokens

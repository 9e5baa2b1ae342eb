"""Computing a finished answer's state again, when speculation has left none that is exact."""

import secrets
from dataclasses import dataclass, field

from prometheus_client import Counter

from cluster_api.keys import PrefixKeys
from engine_host.engine import EngineObserver, InferenceEngine
from kv_transfer.scheduler.interfaces import EngineRequest, SnapshotObserver
from kv_transfer.scheduler.request_state import RequestSnapshotState
from kv_transfer.scheduler.retention import Reason

REPLAYS = Counter("baton_worker_replays", "Answers due to be computed again", ["outcome"])
# A series that first appears at 1 shows no increase.
for _outcome in ("parked", "overtaken", "dropped"):
    REPLAYS.labels(_outcome)

_MAX_WAITING = 64


@dataclass(frozen=True)
class AnswerReplay:
    keys: PrefixKeys
    answered: EngineRequest
    num_tokens: int
    """Where the state is wanted."""
    id: str = field(default_factory=lambda: f"replay-{secrets.token_hex(8)}")

    def leads_to(self, keys: PrefixKeys) -> bool:
        length = self.num_tokens
        return length < len(keys) and keys.at(length) == self.keys.at(length)


class AnswerReplayer(SnapshotObserver, EngineObserver):
    """Owns the answers that wait to be computed again. Its hooks run on the engine's thread.

    One replay runs at a time, the oldest answer first, and starts only when nothing else waits.
    """

    def __init__(self, engine: InferenceEngine) -> None:
        self._engine, self._snapshots = engine, engine.snapshots
        self._waiting: list[AnswerReplay] = []
        self._running: AnswerReplay | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._waiting) and self._running is None

    def on_request_finished(
        self, request: EngineRequest, state: RequestSnapshotState, is_answer_unparked: bool
    ) -> None:
        if is_answer_unparked and not state.is_probe:
            self._waiting.append(AnswerReplay(state.keys, request, request.num_tokens - 1))
            if len(self._waiting) > _MAX_WAITING:
                del self._waiting[0]
                REPLAYS.labels("dropped").inc()
        if self._running and self._running.id == request.request_id:
            is_whole = request.num_computed_tokens == self._running.num_tokens
            REPLAYS.labels("parked" if is_whole else "overtaken").inc()
            self._running = None

    def before_schedule(self) -> None:
        if self.has_work and self._engine.has_spare_compute and self._snapshots.has_spare_memory:
            while self.has_work:
                self._start(self._waiting.pop(0))

    def on_request_added(self, request: EngineRequest, state: RequestSnapshotState) -> None:
        """A turn that computes an answer's tokens anyway takes the place of its replay."""
        if state.is_replay:
            return
        waiting = [replay for replay in self._waiting if not replay.leads_to(state.keys)]
        REPLAYS.labels("overtaken").inc(len(self._waiting) - len(waiting))
        self._waiting = waiting
        if self._running and self._running.leads_to(state.keys):
            self._engine.abort(self._running.id)

    def _start(self, replay: AnswerReplay) -> None:
        """Only an answer is computed again, never a prompt whose state has gone."""
        match = self._snapshots.cache.match(replay.keys, replay.num_tokens)
        last_prompt_token = replay.answered.num_prompt_tokens - 1
        if not last_prompt_token <= match.num_resumable_tokens < replay.num_tokens:
            REPLAYS.labels("dropped").inc()
            return
        self._running, cuts = replay, {replay.num_tokens: Reason.ANSWER_END}
        state = RequestSnapshotState(replay.keys, cuts, is_replay=True)
        self._engine.add_replay(replay.id, replay.answered, replay.num_tokens, state)

"""Computing a finished answer's state again, when speculation has left none that is exact."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import Counter

from cluster_api.keys import PrefixKeys
from kv_transfer.scheduler.cache import SnapshotCache

REPLAYS = Counter("baton_worker_replays", "Answers due to be computed again", ["outcome"])

_MAX_WAITING = 64


@dataclass(frozen=True)
class AnswerReplay:
    keys: PrefixKeys
    num_prompt_tokens: int
    num_tokens: int
    """Where the state is wanted."""
    request: Any
    """The engine's request that gave the answer."""
    id: str = field(default_factory=lambda: f"replay-{secrets.token_hex(8)}")

    def leads_to(self, keys: PrefixKeys) -> bool:
        length = self.num_tokens
        return length < len(keys) and keys.at(length) == self.keys.at(length)


class ReplayQueue:
    """One runs at a time, the oldest answer first."""

    def __init__(self, cache: SnapshotCache) -> None:
        self._cache = cache
        self._waiting: list[AnswerReplay] = []
        self.running: AnswerReplay | None = None

    @property
    def is_due(self) -> bool:
        return bool(self._waiting) and self.running is None

    def add(self, replay: AnswerReplay) -> None:
        self._waiting.append(replay)
        if len(self._waiting) > _MAX_WAITING:
            del self._waiting[0]
            REPLAYS.labels("dropped").inc()

    def start(self) -> AnswerReplay | None:
        """Only an answer is computed again, never a prompt whose state has gone."""
        while self.is_due:
            replay = self._waiting.pop(0)
            resumable = self._cache.match(replay.keys, replay.num_tokens).num_resumable_tokens
            if replay.num_prompt_tokens - 1 <= resumable < replay.num_tokens:
                self.running = replay
                return replay
            REPLAYS.labels("dropped").inc()
        return None

    def overtake(self, keys: PrefixKeys) -> str | None:
        """A turn has come that computes these tokens anyway. Returns a replay's id to abort."""
        waiting = [replay for replay in self._waiting if not replay.leads_to(keys)]
        REPLAYS.labels("overtaken").inc(len(self._waiting) - len(waiting))
        self._waiting = waiting
        return self.running.id if self.running and self.running.leads_to(keys) else None

    def end(self, num_computed_tokens: int) -> None:
        assert self.running is not None
        is_whole = num_computed_tokens == self.running.num_tokens
        REPLAYS.labels("parked" if is_whole else "overtaken").inc()
        self.running = None

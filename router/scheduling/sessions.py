"""Which session a request continues: by its prompt, and by the id that its client gave.

A turn's *history* is the part of its prompt that the next turn repeats: a chat without its
assistant's opener, and otherwise all but the last token. A prompt that starts with a session's
last history continues that session. An id also holds a session together when its client rewrites
the history, as compaction does.
"""

from dataclasses import dataclass
from itertools import count

from cachetools import LRUCache

from cluster_api.keys import CHUNK_TOKENS, PrefixKeys
from cluster_api.proto.generation_pb2 import GenerateRequest
from cluster_api.proto.worker_pb2 import SnapshotInfo
from router.prefix.index import SnapshotIndex

_MAX_SESSIONS = 50_000


@dataclass(eq=False, slots=True)
class TrackedSession:
    name: str
    weights: str | None = None
    decode_id: str = ""
    """The worker of its last turn."""
    num_history_tokens: int = 0
    num_turns: int = 0
    began_at: float = 0.0
    """Of its last turn, when that joined the queue."""
    ended_at: float | None = None
    """Its last answer's end. None while a turn runs, or if the last was cut short."""


@dataclass(frozen=True, slots=True)
class SessionTurn:
    """What is known of a request's past when it arrives."""

    session: TrackedSession | None = None
    """The one whose history it starts with."""
    predecessor: TrackedSession | None = None
    """Without `session`, the last one under its id."""
    num_history_tokens: int = 0
    """Of this request."""
    num_known_tokens: int = 0
    """Of the history of `session`."""
    weights: str | None = None
    """The version that it should stay with."""


def ends_earlier_turn(request: GenerateRequest, turn: SessionTurn, num_tokens: int) -> bool:
    """Whether a snapshot of this length is of the request's own session.

    The others end a system prompt, or lie at a whole chunk where prompts part, or are of this very
    prompt. One turn's end in 64 is taken for one of those, but a turn leaves two.
    """
    if request.output_token_ids and num_tokens >= turn.num_history_tokens:
        return True
    is_shared = num_tokens % CHUNK_TOKENS == 0 or num_tokens in request.checkpoints
    return num_tokens < turn.num_history_tokens and not is_shared


class SessionTable:
    """Owns the most recent sessions. Called only by the `Dispatcher`.

    `_histories` has exactly one entry for each of `_sessions`, with the session as its holder.
    """

    def __init__(self, max_sessions: int = _MAX_SESSIONS) -> None:
        self._max_sessions, self._names = max_sessions, map(str, count())
        self._sessions: dict[str, TrackedSession] = {}
        self._by_id = LRUCache[tuple[str, str], TrackedSession](max_sessions)
        self._histories = SnapshotIndex()

    def identify(self, request: GenerateRequest, keys: PrefixKeys) -> SessionTurn:
        num_history = _count_history(request)
        named = self._by_id.get((request.tenant, request.session_id))
        found = self._histories.lookup(keys)
        if not found:
            return SessionTurn(None, named, num_history, 0, named.weights if named else None)
        session = self._sessions[max(found, key=lambda name: found[name].num_tokens)]
        # One first prompt, sent again and again, is a new session each time.
        has_past = session.num_turns > 1 or session.num_history_tokens < num_history
        weights = named.weights if named else session.weights if has_past else None
        return SessionTurn(session, None, num_history, session.num_history_tokens, weights)

    def record(
        self, request: GenerateRequest, keys: PrefixKeys, turn: SessionTurn
    ) -> TrackedSession:
        """The request has been placed."""
        session, length = turn.session, turn.num_history_tokens
        if session is None or session.num_history_tokens != turn.num_known_tokens:
            session = TrackedSession(next(self._names))  # in the second case, a sibling came first
        session.num_turns += length > session.num_history_tokens
        session.num_history_tokens, session.ended_at = length, None
        self._forget(session.name)
        self._sessions[session.name] = session
        if length:
            anchor = keys.chain[length // CHUNK_TOKENS]
            history = SnapshotInfo(key=keys.at(length), anchor=anchor, num_tokens=length)
            self._histories.update(session.name, (), [history])
        if request.session_id:
            self._by_id[request.tenant, request.session_id] = session
        if len(self._sessions) > self._max_sessions:
            self._forget(next(iter(self._sessions)))
        return session

    def _forget(self, name: str) -> None:
        self._sessions.pop(name, None)
        self._histories.forget(name)


def _count_history(request: GenerateRequest) -> int:
    """A chat has two checkpoints at most: the system prompt's end, and the history's."""
    last = max(0, len(request.packed_token_ids) // 4 - 1)
    is_chat = request.engine_request or len(request.checkpoints) > 1
    return min(last, max(request.checkpoints, default=last)) if is_chat else last

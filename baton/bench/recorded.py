"""A gateway's own trace as sessions.

Its ids cover the answer as well as the prompt, so it shows whether a prompt holds the last answer.
A prompt that has all the whole blocks of an earlier one, and is as long, is taken to have its last
few tokens too.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from baton.bench.workload import Session, TextSpan, WorkloadTurn, cut
from cluster_api.trace_format import RecordedRequest

# A chat's prompt ends in an opener, which the next turn may spell differently.
_OPENER_TOKENS = 32


@dataclass
class _OpenSession:
    started_at: float
    ended_at: float = 0.0
    turns: list[WorkloadTurn] = field(default_factory=list)


@dataclass(frozen=True)
class _Origin:
    """A turn whose tokens later prompts may begin with."""

    turn: WorkloadTurn
    session: _OpenSession

    def first(self, num_tokens: int) -> tuple[TextSpan, ...]:
        return cut((*self.turn.prompt, self.turn.answer), num_tokens)


def join_sessions(requests: Iterable[RecordedRequest]) -> list[Session]:
    joiner = _SessionJoiner()
    # In the order of writing: a line leaves out the blocks that an earlier one has listed.
    for request in sorted(requests, key=lambda each: each.timestamp + each.duration):
        joiner.add(request)
    found = sorted(joiner.sessions, key=lambda session: session.started_at)
    return [
        Session(f"session-{i}", tuple(each.turns), each.started_at - found[0].started_at)
        for i, each in enumerate(found)
    ]


class _SessionJoiner:
    def __init__(self) -> None:
        self.sessions: list[_OpenSession] = []
        self._text_ids = count()
        self._first: dict[int, _Origin] = {}
        """By id: the turn that brought it."""
        self._ends: dict[int, list[tuple[int, _Origin]]] = {}
        """By id: the lengths of the prompts and answers that end in the block after it."""
        self._prompts: dict[int, _Origin] = {}

    def add(self, request: RecordedRequest) -> None:
        ids = [*request.segment_ids, *request.hash_ids]
        marks = list(zip(request.positions, ids, strict=True))
        num_shared, origin, is_exact = self._match(request, marks)
        prompt = origin.first(num_shared) if origin else ()
        if num_new := request.input_length - num_shared:
            prompt += (TextSpan(next(self._text_ids), num_new),)
        answer = TextSpan(next(self._text_ids), request.output_length)

        started_at = request.timestamp / 1000
        if origin and _is_next_turn(origin, num_shared, started_at):
            session, think_seconds = origin.session, started_at - origin.session.ended_at
        else:
            session, think_seconds = _OpenSession(started_at), 0.0
            self.sessions.append(session)
        added = _Origin(WorkloadTurn(prompt, answer, max(0.0, think_seconds)), session)
        session.turns.append(added.turn)
        session.ended_at = started_at + request.duration / 1000

        self._prompts[request.prompt_id] = added
        for end in (request.input_length, request.num_tokens):
            last = next((block_id for at, block_id in reversed(marks) if at <= end), None)
            # One that ends in others' blocks, such as a system prompt, is no sign of a session.
            if last is not None and (is_exact or last not in self._first):
                self._ends.setdefault(last, []).append((end, added))
        for _, block_id in marks:
            self._first.setdefault(block_id, added)

    def _match(
        self, request: RecordedRequest, marks: list[tuple[int, int]]
    ) -> tuple[int, _Origin | None, bool]:
        """The most tokens that it shares, with which turn, and whether up to one of its ends."""
        length = request.input_length
        if same := self._prompts.get(request.prompt_id):
            return length, same, True
        for position, block_id in reversed(marks):
            if position <= length and block_id in self._first:
                ends = [each for each in self._ends.get(block_id, ()) if each[0] <= length]
                if ends:
                    return *max(reversed(ends), key=lambda each: each[0]), True
                return position, self._first[block_id], False
        return 0, None, False


def _is_next_turn(origin: _Origin, num_shared: int, started_at: float) -> bool:
    is_last = origin.session.turns[-1] is origin.turn
    # Times are rounded to a tenth of a millisecond.
    has_ended = origin.session.ended_at <= started_at + 0.001
    return is_last and has_ended and num_shared >= origin.turn.num_prompt_tokens - _OPENER_TOKENS

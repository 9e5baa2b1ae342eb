"""Sessions and turns as plain data: lengths and prefix structure, without any text.

A prompt is a row of spans, each the start of a numbered text. Two prompts share the spans that
they have in common, and then the shorter of two spans of one text.

    turn 0   | system | input 0 |                        answered by text 2
    turn 1   | system | input 0 | text 2 | input 1 |     answered by text 4
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import count, takewhile
from typing import NamedTuple


class TextSpan(NamedTuple):
    text_id: int
    num_tokens: int


@dataclass(frozen=True)
class WorkloadTurn:
    prompt: tuple[TextSpan, ...]
    answer: TextSpan
    think_seconds: float = 0.0
    """The pause after the session's previous answer."""
    earliest_seconds: float = 0.0
    """The turn is not sent before this time, counted from its session's start."""

    @cached_property
    def num_prompt_tokens(self) -> int:
        return sum(span.num_tokens for span in self.prompt)

    @property
    def num_output_tokens(self) -> int:
        return self.answer.num_tokens


@dataclass(frozen=True)
class Session:
    """Each turn waits for the answer to the one before."""

    name: str
    turns: tuple[WorkloadTurn, ...]
    start_seconds: float = 0.0


def cut(spans: Iterable[TextSpan], num_tokens: int) -> tuple[TextSpan, ...]:
    """The first `num_tokens` of a prompt."""
    kept = []
    for span in spans:
        if num_tokens <= 0:
            break
        kept.append(span if span.num_tokens <= num_tokens else TextSpan(span.text_id, num_tokens))
        num_tokens -= span.num_tokens
    return tuple(kept)


def synthetic_sessions(
    num_sessions: int = 8,
    num_turns: int = 30,
    num_shared_tokens: int = 20_000,
    num_first_tokens: int = 10_000,
    num_input_tokens: int = 2_048,
    num_output_tokens: int = 900,
    think_seconds: float = 1.0,
) -> list[Session]:
    """Agents with one system prompt, each of which sends its whole history on every turn."""
    ids = count()
    shared = TextSpan(next(ids), num_shared_tokens)

    def turns() -> Iterator[WorkloadTurn]:
        prompt: tuple[TextSpan, ...] = (shared, TextSpan(next(ids), num_first_tokens))
        for index in range(num_turns):
            answer = TextSpan(next(ids), num_output_tokens)
            yield WorkloadTurn(prompt, answer, think_seconds if index else 0.0)
            prompt += (answer, TextSpan(next(ids), num_input_tokens))

    return [Session(f"agent-{index}", tuple(turns())) for index in range(num_sessions)]


def scale_tokens(sessions: Iterable[Session], factor: float) -> list[Session]:
    """Multiplies every span's length. None falls below one token, so the structure stays."""

    @cache
    def scaled(span: TextSpan) -> TextSpan:
        return TextSpan(span.text_id, max(1, round(span.num_tokens * factor)))

    def turn(old: WorkloadTurn) -> WorkloadTurn:
        return replace(old, prompt=tuple(map(scaled, old.prompt)), answer=scaled(old.answer))

    return [replace(each, turns=tuple(map(turn, each.turns))) for each in sessions]


def scale_time(
    sessions: Iterable[Session], factor: float, max_think_seconds: float = float("inf")
) -> list[Session]:
    """Multiplies every pause and arrival time, and then caps the pauses."""

    def turn(old: WorkloadTurn) -> WorkloadTurn:
        think = min(old.think_seconds * factor, max_think_seconds)
        return replace(old, think_seconds=think, earliest_seconds=old.earliest_seconds * factor)

    return [Session(s.name, tuple(map(turn, s.turns)), s.start_seconds * factor) for s in sessions]


def limit(
    sessions: Iterable[Session], max_turns: int | None = None, max_tokens: int | None = None
) -> list[Session]:
    """Ends each session after `max_turns`, or before the first turn that outgrows `max_tokens`."""

    def fits(turn: WorkloadTurn) -> bool:
        return max_tokens is None or turn.num_prompt_tokens + turn.num_output_tokens <= max_tokens

    ended = (replace(s, turns=tuple(takewhile(fits, s.turns[:max_turns]))) for s in sessions)
    return [session for session in ended if session.turns]


class IdealCache:
    """Forgets nothing, and resumes at any token that was fed to the model before.

    Like any engine, it computes a prompt's last token, and has never fed an answer's last.
    """

    def __init__(self) -> None:
        self._children: dict[tuple[int, TextSpan], int] = {}
        self._longest: dict[tuple[int, int], int] = {}
        """By prefix and text: the most of that text that was fed after that prefix."""

    def serve(self, turn: WorkloadTurn) -> int:
        """The prompt tokens that it reuses. It then remembers the prompt and the answer."""
        node = num_reused = 0
        is_matching = True
        for span in turn.prompt:
            num_fed = self._longest.get((node, span.text_id), 0)
            if is_matching:
                num_reused += min(num_fed, span.num_tokens)
                is_matching = num_fed >= span.num_tokens
            self._longest[node, span.text_id] = max(num_fed, span.num_tokens)
            node = self._children.setdefault((node, span), len(self._children) + 1)
        end = node, turn.answer.text_id
        self._longest[end] = max(self._longest.get(end, 0), turn.answer.num_tokens - 1)
        return min(num_reused, turn.num_prompt_tokens - 1)


def count_ideal_prefill_tokens(sessions: Sequence[Session]) -> int:
    """The prompt tokens that an ideal cache computes."""
    ideal = IdealCache()
    return sum(turn.num_prompt_tokens - ideal.serve(turn) for s in sessions for turn in s.turns)

"""Recorded traffic as sessions: Mooncake's traces, and kv-cache-tester's Claude Code sessions.

Both name a prompt's whole blocks by id, and neither says whether a prompt holds the last answer.
We take it that it does when it has all of an earlier prompt's blocks, and room for that answer.
A gateway's own trace does say, and `recorded` reads it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path, PurePath
from typing import Annotated, TypeVar

from pydantic import BaseModel, BeforeValidator, Discriminator, Field, Tag, ValidationError

from baton.bench.recorded import join_sessions
from baton.bench.rows import TraceRow, read_rows
from baton.bench.workload import (
    Session,
    TextSpan,
    WorkloadTurn,
    cut,
    scale_tokens,
    synthetic_sessions,
)
from cluster_api.errors import UserError
from cluster_api.trace_format import RecordedRequest

SYNTHETIC = "synthetic"
MOONCAKE_BLOCK_TOKENS = 512


def _refuse_booleans(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


_NUMBER = BeforeValidator(_refuse_booleans)
_Length = Annotated[int, Field(gt=0, le=100_000_000), _NUMBER]
_Count = Annotated[int, Field(ge=0, le=100_000_000), _NUMBER]
_Time = Annotated[float, Field(ge=0, allow_inf_nan=False), _NUMBER]
_Model = TypeVar("_Model", bound=BaseModel)


class _MooncakeRequest(BaseModel):
    timestamp: _Time
    input_length: _Length
    output_length: _Count
    hash_ids: list[int]


class _AgentRequest(BaseModel):
    input_length: _Length = Field(alias="in")
    output_length: _Count = Field(alias="out")
    hash_ids: list[int]
    think_time: Annotated[float, Field(allow_inf_nan=False)] | None = None


def _kind_of(entry: object) -> str:
    return "agent" if isinstance(entry, dict) and "requests" in entry else "request"


class _Agent(BaseModel):
    id: str | int | None = None
    block_size: _Length = 64
    requests: list[
        Annotated[
            Annotated[_AgentRequest, Tag("request")] | Annotated["_Agent", Tag("agent")],
            Discriminator(_kind_of),
        ]
    ]

    def flatten(self) -> Iterator[_AgentRequest]:
        """A sub-agent's requests stand where its parent waited for it."""
        for entry in self.requests:
            yield from entry.flatten() if isinstance(entry, _Agent) else [entry]


def load_sessions(
    source: str | Path,
    scale: float = 1.0,
    max_sessions: int | None = None,
    block_tokens: int = MOONCAKE_BLOCK_TOKENS,
) -> list[Session]:
    """`source` is "synthetic", or a trace: a file, an archive or a folder. Raises UserError."""
    if not 0 < scale <= 1000:
        raise UserError(f"the scale must be above 0 and at most 1000, not {scale}")
    if source == SYNTHETIC:
        sessions = synthetic_sessions(max_sessions) if max_sessions else synthetic_sessions()
    else:
        sessions = list(islice(_read(Path(source).expanduser(), block_tokens), max_sessions))
    if not sessions:
        raise UserError(f"{source} holds no requests (traces are .json or .jsonl files)")
    return sessions if scale == 1 else scale_tokens(sessions, scale)


def _read(path: Path, block_tokens: int) -> Iterable[Session]:
    rows = read_rows(path)
    if (first := next(rows, None)) is None:
        return []
    if isinstance(first.value, dict) and "baton_trace" in first.value:
        return join_sessions(_validate(RecordedRequest, row) for row in chain([first], rows))
    if _kind_of(first.value) == "agent":
        return _read_agents(chain([first], rows))
    return _read_mooncake(chain([first], rows), block_tokens)


def _read_agents(rows: Iterable[TraceRow]) -> Iterator[Session]:
    text_ids = count()
    for row in rows:
        agent = _validate(_Agent, row)
        tree, turns = _PromptTree(agent.block_size, text_ids), list[WorkloadTurn]()
        for request in agent.flatten():
            if problem := _check_blocks(request, agent.block_size):
                raise row.error(f"request {len(turns) + 1}: {problem}")
            added, _ = tree.add(request, may_drop_answer=True)
            think_seconds = max(0.0, request.think_time or 0.0) if turns else 0.0
            turns.append(WorkloadTurn(added.spans, added.answer, think_seconds))
        if turns:
            name = f"{PurePath(row.file).name}:{row.line}" if agent.id is None else str(agent.id)
            yield Session(name, tuple(turns))


def _read_mooncake(rows: Iterable[TraceRow], block_tokens: int) -> list[Session]:
    requests = []
    for row in rows:
        requests.append(_validate(_MooncakeRequest, row))
        if problem := _check_blocks(requests[-1], block_tokens):
            raise row.error(f"{problem}; --block-tokens sets another size")
    requests.sort(key=lambda request: request.timestamp)
    tree = _PromptTree(block_tokens, count())
    sessions: list[tuple[float, list[WorkloadTurn]]] = []
    by_last_answer: dict[TextSpan | None, tuple[float, list[WorkloadTurn]]] = {}
    for request in requests:
        seconds = (request.timestamp - requests[0].timestamp) / 1000
        added, carried = tree.add(request, may_drop_answer=False)
        if carried not in by_last_answer:
            sessions.append((seconds, []))
        start, turns = by_last_answer[added.answer] = by_last_answer.pop(carried, sessions[-1])
        turns.append(WorkloadTurn(added.spans, added.answer, earliest_seconds=seconds - start))
    return [Session(f"session-{i}", tuple(turns), at) for i, (at, turns) in enumerate(sessions)]


def _validate(model: type[_Model], row: TraceRow) -> _Model:
    if not isinstance(row.value, dict):
        raise row.error(f"expected a JSON object, not {row.value!r:.60}")
    try:
        return model.model_validate(row.value)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(str(part) for part in first["loc"] if part not in ("agent", "request"))
        if not field:
            raise row.error(first["msg"]) from None
        given = "" if first["type"] == "missing" else f", not {first['input']!r:.60}"
        raise row.error(f"{field}: {first['msg']}{given}") from None


def _check_blocks(request: _MooncakeRequest | _AgentRequest, block_tokens: int) -> str | None:
    num_ids, num_tokens = len(request.hash_ids), request.input_length
    if num_tokens // block_tokens <= num_ids <= -(-num_tokens // block_tokens):
        return None
    return f"{num_ids} hash ids do not fit {num_tokens} tokens in blocks of {block_tokens}"


@dataclass(frozen=True)
class _Prompt:
    spans: tuple[TextSpan, ...]
    answer: TextSpan
    num_tokens: int
    tail_ids: list[int]
    """The id of its unfinished block, in traces that give one."""


class _PromptTree:
    """Turns block ids into spans. A node is a run of whole blocks; node 0 is the empty run."""

    def __init__(self, block_tokens: int, text_ids: Iterator[int]) -> None:
        self._block_tokens, self._text_ids = block_tokens, text_ids
        self._children: dict[tuple[int, int], int] = {}
        self._first_spans: list[tuple[TextSpan, ...]] = [()]
        """By node: the prompt that brought it."""
        self._ending_at: dict[int, _Prompt] = {}
        self._last_ids: Sequence[int] = []
        self._last_node = 0

    def add(
        self, request: _MooncakeRequest | _AgentRequest, may_drop_answer: bool
    ) -> tuple[_Prompt, TextSpan | None]:
        """The request's prompt, and the earlier answer that it carries on from, if any."""
        num_tokens = request.input_length
        num_blocks = num_tokens // self._block_tokens
        ids, tail_ids = request.hash_ids[:num_blocks], request.hash_ids[num_blocks:]
        node, num_matched = self._match(ids)
        spans, carried = cut(self._first_spans[node], num_matched * self._block_tokens), None
        is_own_end = num_matched < num_blocks
        if earlier := self._ending_at.get(node):
            growth = num_tokens - earlier.num_tokens
            if growth >= earlier.answer.num_tokens:
                spans, carried, is_own_end = (*earlier.spans, earlier.answer), earlier.answer, True
            elif (growth > 0 and may_drop_answer) or (growth == 0 and tail_ids == earlier.tail_ids):
                spans, is_own_end = earlier.spans, True
        if num_new := num_tokens - sum(span.num_tokens for span in spans):
            spans += (TextSpan(next(self._text_ids), num_new),)
        answer = TextSpan(next(self._text_ids), max(1, request.output_length))
        prompt = _Prompt(spans, answer, num_tokens, tail_ids)
        if carried:
            del self._ending_at[node]
        for block_id in ids[num_matched:]:
            self._children[node, block_id] = len(self._first_spans)
            node = len(self._first_spans)
            self._first_spans.append(spans)
        # A prompt that ends in others' blocks, such as a system prompt, is no sign of a session.
        if is_own_end:
            self._ending_at[node] = prompt
        self._last_ids, self._last_node = ids, node
        return prompt, carried

    def _match(self, ids: Sequence[int]) -> tuple[int, int]:
        node = num_matched = 0
        if ids[: len(self._last_ids)] == self._last_ids:
            node, num_matched = self._last_node, len(self._last_ids)
        while num_matched < len(ids) and (child := self._children.get((node, ids[num_matched]))):
            node, num_matched = child, num_matched + 1
        return node, num_matched

"""Which grammar a request's tools, `tool_choice` and format ask for."""

import asyncio
import json
from hashlib import sha256
from typing import Any, NamedTuple

import orjson
from cachetools import LRUCache
from vllm.parser.abstract_parser import structured_outputs_to_format
from vllm.sampling_params import StructuredOutputsParams

from gateway.apis.checks import check_schemas
from gateway.context import RequestContext
from gateway.errors import invalid
from gateway.k3.grammar.answer import AnswerGrammar, AnswerShape, Constraint, MarkerIds

_CACHE_CHARS = 32 << 20


class _Written(NamedTuple):
    tag: str
    ignored: set[str]
    unheld_tools: set[str | None]
    """Whose schemas it holds only in part. None stands for the format."""


class K3Grammars:
    """Owns recent grammars, since an agent asks for the same one every turn.

    Only the event loop calls it. A new grammar is written on another thread.
    """

    def __init__(self, ids: MarkerIds, strict_level: str | None) -> None:
        """`strict_level` is vLLM's `--tool-strict-level`."""
        self._ids, self._strict_level = ids, strict_level or "auto"
        self._cache = LRUCache[bytes, _Written](_CACHE_CHARS, lambda each: len(each.tag))

    async def choose(self, params: Any, context: RequestContext) -> StructuredOutputsParams | None:
        """None if the answer is free, or if the client's own grammar says all. Raises ApiError."""
        prompt, use, given = context.chat_prompt, context.tool_use, params.structured_outputs
        assert prompt is not None
        tools = [self._constraint(function) for function in use.callable]
        wanted, own = _read_format(given, context), None
        if given and not wanted:
            if use.is_forced:
                context.ignored.add(context.format_param)
            elif given.structural_tag or not tools:
                return None
            else:
                own = structured_outputs_to_format(given).model_dump()
        if wanted and prompt.is_continued:  # a grammar cannot start in the middle of a value
            context.ignored.add(wanted.param)
            wanted = None
        is_limited = use.is_forced or len(tools) < len(use.functions) or not use.is_parallel
        has_strict = any(function.get("strict") for function in use.callable)
        has_rules = is_limited or has_strict or self._strict_level != "auto"
        if not (given or (use.functions and has_rules)):
            return None
        shape = AnswerShape(
            is_thinking=prompt.is_thinking,
            has_thinking_budget=params.thinking_token_budget is not None,
            is_continued=prompt.is_continued,
            format=wanted,
            tools=tools,
            needs_call=use.is_forced or own is not None,
            is_parallel=use.is_parallel,
        )
        key = sha256(orjson.dumps([context.caller.tenant, shape, own])).digest()
        if (written := self._cache.get(key)) is None:
            written = await asyncio.to_thread(self._write, shape, own)
            if len(written.tag) <= _CACHE_CHARS:
                self._cache[key] = written
        context.ignored |= written.ignored
        context.unheld = [c for c in (*tools, wanted) if c and c.tool in written.unheld_tools]
        return StructuredOutputsParams(structural_tag=written.tag)

    def _constraint(self, function: dict[str, Any]) -> Constraint:
        is_held = function.get("strict") or self._strict_level == "parameter"
        schema = function.get("parameters") if is_held else True
        return Constraint("tools", schema, function["name"])

    def _write(self, shape: AnswerShape, own: Any) -> _Written:
        """`own` is the client's grammar for the text: the answer is that, or calls."""
        ignored: set[str] = set()
        for each in (*shape.tools, *([shape.format] if shape.format else ())):
            check_schemas(each.param, [each.schema], each.tool)
        grammar = AnswerGrammar(shape, self._ids, ignored)
        whole = _ebnf(grammar.whole())
        if own is not None:
            before, after = map(_ebnf, AnswerGrammar(shape, self._ids, ignored).around_text())
            text = {"type": "sequence", "elements": [before, own, after]}
            whole = {"type": "or", "elements": [whole, text]}
        tag = json.dumps({"type": "structural_tag", "format": whole})
        return _Written(tag, ignored, {each.tool for each in grammar.unheld})


def _read_format(given: Any, context: RequestContext) -> Constraint | None:
    if not given or not (given.json_object or given.json is not None):
        return None
    schema = {"type": "object"} if given.json_object else given.json
    if isinstance(schema, str):
        try:
            schema = orjson.loads(schema)
        except orjson.JSONDecodeError as error:
            raise invalid(context.format_param, f"invalid JSON schema: {error}") from None
    return Constraint(context.format_param, schema or True)


def _ebnf(text: str) -> dict[str, Any]:
    return {"type": "grammar", "grammar": text}

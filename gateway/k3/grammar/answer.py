"""The whole answer: reasoning, then text or JSON, then calls.

    why ⟦think⟩ ⟨response⟩ text ⟦response⟩ ⟨tools⟩ ⟨call ..⟩ ⟨argument ..⟩ value ⟦argument⟩ ⟦call⟩
    ⟦tools⟩ ⟦message⟩

Markers are token ids, so their spellings are only text.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from gateway.errors import invalid
from gateway.k3.grammar.rules import (
    EMPTY,
    Expression,
    Rules,
    SchemaProblem,
    either,
    literal,
    optional,
    repeat,
    sequence,
)
from gateway.k3.grammar.strings import Strings
from gateway.k3.grammar.values import Key, Values

_NUM_COUNTED_CALLS = 8  # later calls may carry any index
_NOT_IN_KEYS = ((0x22, 0x22),)
_NO_ARGUMENTS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class MarkerIds:
    open: int
    close: int
    sep: int
    special: Sequence[int]
    """Every id that is not text, these three among them."""


@dataclass(frozen=True)
class Constraint:
    """A schema, and whose it is."""

    param: str
    schema: Any
    tool: str | None = None


@dataclass(frozen=True)
class AnswerShape:
    is_thinking: bool = False
    has_thinking_budget: bool = False
    is_continued: bool = False
    format: Constraint | None = None
    tools: Sequence[Constraint] = ()
    """Those that may be called. One whose schema is True takes any arguments."""
    needs_call: bool = False
    is_parallel: bool = True


class AnswerGrammar:
    """The EBNF of one request's answer. Writing it raises ApiError.

    The keywords that it cannot hold are named in `ignored`, and their schemas are in `unheld`.
    """

    def __init__(self, shape: AnswerShape, ids: MarkerIds, ignored: set[str]) -> None:
        self._shape, self._ids, self._ignored, self._rules = shape, ids, ignored, Rules()
        self._bare = Strings(self._rules, False, set())
        self.unheld: list[Constraint] = []

    def whole(self) -> str:
        shape, calls = self._shape, self._calls()
        if shape.format:
            text = self._json(shape.format)
        else:  # a forced call has no text before it, as in OpenAI's and Anthropic's services
            text = None if shape.needs_call and not shape.is_continued else self._bare.of_length()
        end = self._closer("response")
        options = [sequence(text, end, calls if shape.needs_call else optional(calls))]
        if shape.format or text is None:
            options.append(sequence(end, calls))
        return self._text(sequence(self._opening(), either(options), self._closer("message")))

    def around_text(self) -> tuple[str, str]:
        """What goes before and after a text that has a grammar of its own."""
        closing = sequence(self._closer("response"), self._closer("message"))
        return self._text(self._opening()), self._text(closing)

    def _text(self, root: Expression) -> str:
        assert root is not None
        return self._rules.text(root)

    def _opening(self) -> Expression:
        if not self._shape.is_thinking:
            return EMPTY
        # By tokens, not characters: a budget may end the reasoning inside a character,
        # or inside the closer that the model had begun.
        words = f"ExcludeToken({', '.join(map(str, self._ids.special))})*"
        if self._shape.has_thinking_budget:
            begun = either(literal("think"[:end]) for end in range(6))
            words += f" (Token({self._ids.close}) {begun})?"
        return sequence(words, self._closer("think"), self._opener(literal("response")))

    def _json(self, wanted: Constraint) -> Expression:
        with self._reading(wanted) as values:
            return _satisfiable(values.json(wanted.schema))

    def _calls(self) -> Expression:
        named, end = self._rules.named, self._closer("call")
        tools = [
            (
                named(literal(f'call tool="{_attribute(tool.tool or "")}" index="')),
                named(sequence(f"Token({self._ids.sep})", self._arguments(tool), end)),
            )
            for tool in self._shape.tools
        ]

        def call(index: str) -> Expression:
            middle = named(sequence(index, literal('"')))
            options = either(sequence(head, middle, rest) for head, rest in tools)
            return named(sequence(f"Token({self._ids.open})", options))

        later: Expression = EMPTY
        if self._shape.is_parallel:
            later = repeat(call("[1-9] [0-9]{0,3}"))
            for index in range(_NUM_COUNTED_CALLS, 1, -1):
                later = optional(sequence(call(f'"{index}"'), later))
        return named(
            sequence(self._opener(literal("tools")), call('"1"'), later, self._closer("tools"))
        )

    def _arguments(self, tool: Constraint) -> Expression:
        def build() -> Expression:
            with self._reading(tool) as values:
                schema = _NO_ARGUMENTS if tool.schema is None else tool.schema
                objects = [s for s in values.reader.alternatives(schema) if s["type"] == "object"]
                if any("enum" in each for each in objects):
                    values.reader.unenforced.add("enum")
                member = partial(self._argument, values)
                return _satisfiable(either(values.members(s, member, EMPTY) for s in objects))

        return self._rules.define(("arguments", tool.schema is True or tool.tool), build)

    def _argument(self, values: Values, name: Key, schema: Any) -> Expression:
        if isinstance(name, str):
            key: Expression = literal(_attribute(name))
        elif isinstance(name, list):
            key = self._bare.other_than(map(_attribute, name), _NOT_IN_KEYS)
        else:
            key = either(values.plain(each, True) for each in values.reader.alternatives(name))
        typed = either(
            sequence(
                literal(f'{each["type"].replace("integer", "number")}"'),
                f"Token({self._ids.sep})",
                values.plain(each, is_bare=True),
            )
            for each in values.reader.alternatives(schema)
        )
        start = f"Token({self._ids.open})", literal('argument key="'), key, literal('" type="')
        return sequence(*start, typed, self._closer("argument"))

    @contextmanager
    def _reading(self, wanted: Constraint) -> Iterator[Values]:
        values = Values(self._rules, wanted.schema)
        subject = f"the schema of the tool {wanted.tool!r}" if wanted.tool else "the schema"
        try:
            yield values
        except SchemaProblem as problem:
            raise invalid(wanted.param, f"{subject} {problem}") from None
        except (RecursionError, TypeError, AttributeError):  # a $ref can point at anything
            problem_text = "is too deep, or has a $ref to what is not a schema"
            raise invalid(wanted.param, f"{subject} {problem_text}") from None
        unenforced = values.reader.unenforced
        if unenforced - {"format"}:  # by JSON Schema's rules, a format is only a hint
            self.unheld.append(wanted)
        place = f"{wanted.param}.{wanted.tool}" if wanted.tool else wanted.param
        self._ignored.update(f"{place}.{keyword}" for keyword in unenforced)

    def _opener(self, tag: str) -> str:
        return f"Token({self._ids.open}) {tag} Token({self._ids.sep})"

    def _closer(self, tag: str) -> Expression:
        return self._rules.named(f"Token({self._ids.close}) {literal(tag)} Token({self._ids.sep})")


def _satisfiable(expression: Expression) -> str:
    if expression is None:
        raise SchemaProblem("admits no value here")
    return expression


def _attribute(text: str) -> str:
    return text.replace("&", "&amp;").replace('"', "&quot;")

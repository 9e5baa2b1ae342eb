"""Checking a finished call or JSON answer against a schema that its grammar holds only in part."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry
from referencing.exceptions import Unresolvable

from gateway.k3.answer import AnswerReader
from gateway.k3.grammar.answer import Constraint
from gateway.k3.grammar.patterns import in_python


@dataclass(frozen=True)
class FinishedValue:
    wanted: Constraint
    text: str


class ValueCollector:
    """Reads one answer's markup, and gives out each value to be checked as soon as it is whole."""

    def __init__(self, checked: Sequence[Constraint], is_thinking: bool) -> None:
        self._by_tool = {each.tool: each for each in checked}  # a format has no tool
        self._reader = AnswerReader(is_thinking)
        self._tool: str | None = None
        self._text = ""

    def read(self, markup: str, has_ended: bool) -> list[FinishedValue]:
        """`has_ended`: the model ended the answer, which was not cut."""
        piece, whole = self._reader.read(markup, has_ended), []
        self._text += piece.content
        for call in piece.calls:
            if call.name is not None:
                whole.append((self._tool, self._text))
                self._tool, self._text = call.name, ""
            self._text += call.arguments
        if has_ended or (self._tool is not None and not self._reader.is_in_call):
            whole.append((self._tool, self._text))
            self._text = ""
        return [
            FinishedValue(self._by_tool[t], text)
            for t, text in whole
            if text and t in self._by_tool
        ]


def find_violation(value: FinishedValue) -> str | None:
    """The keyword and the place. A client's schema can take any time: run this within limits."""
    try:
        instance = _load(value.text)
    except ValueError:
        return None  # the syntax is the grammar's to hold
    schema = _load(json.dumps(value.wanted.schema))
    schema.pop("$schema", None)  # a `$ref` to the root would switch to that dialect's own keywords
    is_current = Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(
        value.wanted.schema
    )
    base = Draft202012Validator if is_current else Draft7Validator
    keywords = {"pattern": _pattern, "type": partial(_nullable_type, base.VALIDATORS["type"])}
    # With a registry of its own, it fetches no `$ref`.
    validator = validators.extend(base, keywords)(schema, registry=Registry())
    try:
        error = best_match(validator.iter_errors(instance))
    except (re.error, Unresolvable):
        return None  # it cannot be read here either, and has been named as ignored
    return error and f"`{error.validator or 'false'}` at {error.json_path[:200]}"


def _load(text: str) -> Any:
    """With exact numbers: as floats, 0.07 is no multiple of 0.01."""

    def exact(digits: str) -> Fraction | int:
        number = Fraction(digits)
        return int(number) if number.denominator == 1 else number

    return json.loads(text, parse_float=exact)


def _pattern(_: Any, pattern: str, instance: Any, schema: Any) -> Iterator[ValidationError]:
    try:  # dialects differ on whether `\w` is ASCII, so either reading will do
        readings = [re.compile(in_python(pattern), flags) for flags in (re.ASCII, re.NOFLAG)]
    except re.error:
        return
    if isinstance(instance, str) and not any(each.search(instance) for each in readings):
        yield ValidationError("does not match")


def _nullable_type(check: Any, validator: Any, types: Any, instance: Any, schema: Any) -> Any:
    is_excused = instance is None and schema.get("nullable") is True
    return () if is_excused else check(validator, types, instance, schema)

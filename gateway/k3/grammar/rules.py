"""A grammar's named rules, and the expressions that they are made of."""

import json
from collections.abc import Callable, Hashable, Iterable

Expression = str | None
"""EBNF that can stand in a sequence. None matches nothing."""

EMPTY = '""'
_MAX_RULES = 50_000


class SchemaProblem(Exception):
    """No grammar can be written for a schema. The message completes "its schema ..."."""


class Rules:
    """The rules of one grammar. Each key is built once, and may refer to itself."""

    def __init__(self) -> None:
        self._names: dict[Hashable, str | None] = {}
        self._reused: set[str | None] = set()
        self._lines: list[str] = []

    def define(self, key: Hashable, build: Callable[[], Expression]) -> Expression:
        if key in self._names:
            self._reused.add(self._names[key])
            return self._names[key]
        if len(self._names) >= _MAX_RULES:
            raise SchemaProblem("is too large to enforce")
        name = self._names[key] = f"r{len(self._names)}"
        if (body := build()) is not None:
            self._lines.append(f"{name} ::= {body}")
        elif name in self._reused:
            raise SchemaProblem("has a recursive part that admits no value")
        else:
            self._names[key] = None
        return self._names[key]

    def named(self, body: Expression) -> Expression:
        """`body` under a name, so that using it twice does not compile it twice."""
        return self.define(body, lambda: body)

    def text(self, root: str) -> str:
        return "\n".join((f"root ::= {root}", *self._lines))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def sequence(*parts: Expression) -> Expression:
    return None if None in parts else " ".join(filter(None, parts)) or EMPTY


def either(options: Iterable[Expression]) -> Expression:
    kept = [option for option in dict.fromkeys(options) if option is not None]
    return f"({' | '.join(kept)})" if kept else None


def repeat(part: Expression, least: int = 0, most: int | None = None) -> Expression:
    if most is not None and most < least:
        return None
    if part is None or most == 0:
        return None if least else EMPTY
    return f"({part}){{{least},{'' if most is None else most}}}"


def optional(part: Expression) -> Expression:
    return either((EMPTY, part))

"""Strings by length and pattern: bare, as K3 writes an argument, or escaped, as inside JSON."""

import json
import re
from collections.abc import Iterable, Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from gateway.k3.grammar.patterns import in_python
from gateway.k3.grammar.rules import EMPTY, Expression, Rules, either, literal, repeat, sequence

Ranges = Sequence[tuple[int, int]]

_ALL: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_ESCAPED: Ranges = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": ((48, 57),),
    "WORD": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "SPACE": ((9, 13), (32, 32)),
}
# Regex dialects disagree on these, so `\S` and `.` admit none of them.
_LINE_ENDS: Ranges = ((10, 10), (13, 13), (0x2028, 0x2029))
_ODD_SPACES: Ranges = (
    *((0x1C, 0x1F), (0x85, 0x85), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A)),
    *((0x2028, 0x2029), (0x202F, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000), (0xFEFF, 0xFEFF)),
)
_HEX = "[0-9a-fA-F]"
_ESCAPE = (  # of one character: never half of a surrogate pair
    rf'"\\" (["\\/bfnrt] | "u" ([0-9a-cefA-CEF] {_HEX} | [dD] [0-7]'
    rf' | [dD] [89abAB] {_HEX} {_HEX} "\\u" [dD] [c-fC-F]) {_HEX} {_HEX})'
)
_PADDING = _parser.parse(r"[\s\S]*")[0]

_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_BY_FOUR = r"0[48]|[2468][048]|[13579][26]"
_DATE = rf"([1-9]\d{{3}}-({_DAY})|([1-9]\d({_BY_FOUR})|([2468][048]|[13579][26])00)-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HOST = r"[a-zA-Z\d]+(-+[a-zA-Z\d]+)*(\.[a-zA-Z\d]+(-+[a-zA-Z\d]+)*)*"
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "hostname": _HOST,
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_HOST}",
    "uri": rf"[a-zA-Z][a-zA-Z\d+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})*",
}


class _Unenforceable(Exception):
    """A grammar cannot follow this pattern."""


class Strings:
    """Writes the inside of strings, without quotes, into one grammar's rules.

    Where it cannot hold a keyword it admits more, and adds the keyword to `unenforced`.
    """

    def __init__(self, rules: Rules, is_escaped: bool, unenforced: set[str]) -> None:
        self._rules, self._is_escaped, self._unenforced = rules, is_escaped, unenforced

    def of_length(self, least: int = 0, most: int | None = None) -> Expression:
        if not self._is_escaped and (least, most) == (0, None):
            return self._rules.named(f"{_class_of(_ALL)}*")
        return self._rules.named(repeat(self._character(_ALL), least, most))

    def matching(self, pattern: str, least: int, most: int | None) -> Expression:
        """As in JSON Schema, a pattern may match anywhere."""
        try:
            parsed = _parser.parse(in_python(pattern))
            if parsed.state.flags & ~re.UNICODE:
                raise _Unenforceable
            return either(
                self._sequence(_within(parsed.state, nodes, least, most, self._unenforced))
                for nodes in _whole_matches(list(parsed))
            )
        except (re.error, OverflowError, _Unenforceable):
            self._unenforced.add("pattern")
            return self.of_length(least, most)

    def other_than(self, names: Iterable[str], banned: Ranges = ()) -> Expression:
        """Any string but `names`, without `banned` characters."""
        names = set(names)
        firsts = sorted({name[0] for name in names if name})
        other = self._character(_without(_ALL, [*banned, *((ord(c), ord(c)) for c in firsts)]))
        rest = self._rules.named(repeat(self._character(_without(_ALL, banned))))
        options = [None if "" in names else '""', sequence(other, rest)]
        for first in firsts:
            tails = (name[1:] for name in names if name.startswith(first))
            start = self._character(_without([(ord(first), ord(first))], banned))
            options.append(sequence(start, self.other_than(tails, banned)))
        return self._rules.named(either(options))

    def _sequence(self, nodes: Iterable[Any] | None) -> Expression:
        return None if nodes is None else sequence(*(self._node(*node) for node in nodes))

    def _node(self, operation: Any, value: Any) -> Expression:
        match str(operation):
            case "BRANCH":
                return either(map(self._sequence, value[1]))
            case "SUBPATTERN" if not (value[1] or value[2]):
                return self._sequence(value[3])
            case "MAX_REPEAT" | "MIN_REPEAT":
                most = None if value[1] == _parser.MAXREPEAT else value[1]
                return repeat(self._sequence(value[2]), value[0], most)
            case "ASSERT" | "ASSERT_NOT" | "AT":  # a look-around or a boundary writes nothing
                self._unenforced.add("pattern")
                return EMPTY
        return self._character(_ranges_of(operation, value))

    def _character(self, ranges: Ranges) -> Expression:
        if not self._is_escaped:
            return self._rules.named(_class_of(ranges)) if ranges[8:] else _class_of(ranges)
        plain = _class_of(_without(ranges, _ESCAPED))
        if ranges == _ALL:
            return either((plain, self._rules.named(_ESCAPE)))
        codes = (c for low, high in _ESCAPED for c in range(low, high + 1))
        escapes = (json.dumps(chr(c))[1:-1] for c in codes if any(a <= c <= b for a, b in ranges))
        return either((plain, self._rules.named(either(map(literal, escapes)))))


def _whole_matches(nodes: list[Any]) -> Iterable[list[Any]]:
    """Each alternative without its anchors, and with any text where it has none."""
    for index in {0, len(nodes) - 1} if nodes else ():
        operation, value = nodes[index]
        if "AT_" not in repr(value):
            continue
        if str(operation) in ("BRANCH", "SUBPATTERN"):
            for inner in value[1] if str(operation) == "BRANCH" else value[3:]:
                yield from _whole_matches([*nodes[:index], *inner, *nodes[index + 1 :]])
            return
    has_start = bool(nodes) and str(nodes[0][1]).startswith("AT_BEGINNING")
    has_end = bool(nodes) and str(nodes[-1][1]).startswith("AT_END")
    inner = nodes[has_start : len(nodes) - has_end]
    yield [_PADDING] * (not has_start) + inner + [_PADDING] * (not has_end)


def _within(
    state: Any, nodes: list[Any], least: int, most: int | None, unenforced: set[str]
) -> list[Any] | None:
    """`nodes` held to a length, which is possible if just one run of characters varies."""
    widths = [_parser.SubPattern(state, [node]).getwidth() for node in nodes]
    shortest, longest = sum(w[0] for w in widths), sum(w[1] for w in widths)
    if shortest >= least and (most is None or longest <= most):
        return nodes
    if longest < least or (most is not None and shortest > most):
        return None
    index, *others = (i for i, (low, high) in enumerate(widths) if low != high)
    operation, value = nodes[index]
    if others or not str(operation).endswith("_REPEAT") or value[2].getwidth() != (1, 1):
        unenforced.add("minLength" if shortest < least else "maxLength")
        return nodes
    fixed = shortest - value[0]
    high = value[1] if most is None else min(value[1], most - fixed)
    run = operation, (max(value[0], least - fixed), high, value[2])
    return [*nodes[:index], run, *nodes[index + 1 :]]


def _ranges_of(operation: Any, value: Any) -> Ranges:
    match str(operation):
        case "LITERAL":
            return _without([(value, value)], [(0xD800, 0xDFFF)])
        case "RANGE":
            return _without([value], [(0xD800, 0xDFFF)])
        case "NOT_LITERAL":
            return _without(_ALL, [(value, value)])
        case "ANY":
            return _without(_ALL, _LINE_ENDS)
        case "CATEGORY":
            name = str(value).rpartition("_")[2]
            if "NOT" not in str(value):
                return _CATEGORIES[name]
            odd = _ODD_SPACES if name == "SPACE" else ()
            return _without(_ALL, [*_CATEGORIES[name], *odd])
        case "IN":
            is_negated = str(value[0][0]) == "NEGATE"
            members = [each for node in value[is_negated:] for each in _ranges_of(*node)]
            if is_negated and "CATEGORY_SPACE" in repr(value):
                members += _ODD_SPACES
            others = _without(_ALL, members)
            return others if is_negated else _without(_ALL, others)
    raise _Unenforceable  # a back-reference, or a group with flags


def _without(ranges: Ranges, removed: Ranges) -> Ranges:
    """`ranges` are in order, and so is the result."""
    kept, cuts = [], sorted(removed, reverse=True)
    for low, high in ranges:
        while cuts and cuts[-1][0] <= high and low <= high:
            start, end = cuts[-1]
            if start > low:
                kept.append((low, start - 1))
            low = max(low, end + 1)
            if end <= high:
                cuts.pop()
        if low <= high:
            kept.append((low, high))
    return tuple(kept)


def _class_of(ranges: Ranges) -> Expression:
    return "[" + "".join(rf"\U{a:08x}-\U{b:08x}" for a, b in ranges) + "]" if ranges else None

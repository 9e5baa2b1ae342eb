"""The values that fit a schema, spaced as K3's encoder writes them back into a prompt."""

import json
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator

from gateway.k3.grammar import numbers
from gateway.k3.grammar.rules import (
    EMPTY,
    Expression,
    Rules,
    either,
    literal,
    optional,
    repeat,
    sequence,
)
from gateway.k3.grammar.schemas import Schema, SchemaReader, is_open, key_of, property_of
from gateway.k3.grammar.strings import FORMATS, Strings

Key = str | list[str] | Schema
"""That key, any but those in the list, or any that fits a string's schema."""
Member = Callable[[Key, Any], Expression]
"""Writes a key, and a value by its schema."""

_COMMA, _QUOTE = literal(", "), literal('"')
_MAX_UNORDERED = 6  # keys in any order, each once, take a rule for each subset
# The keywords that no grammar here holds in full, with the values that ask for nothing.
_IDLE: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "contains": [],
    "unevaluatedItems": [True, {}],
    "unevaluatedProperties": [True, {}, False],
    "patternProperties": [{}],
    "propertyNames": [True, {}, {"type": "string"}],
    **{name: [{}] for name in ("dependencies", "dependentRequired", "dependentSchemas")},
}


class Values:
    """Writes the parts of one schema into a grammar's rules.

    What it writes is valid by the schema, but for the keywords in `reader.unenforced`.
    """

    def __init__(self, rules: Rules, root: Any) -> None:
        self._rules, self.reader = rules, SchemaReader(root)
        self._bare, self._escaped = (
            Strings(rules, is_escaped, self.reader.unenforced) for is_escaped in (False, True)
        )

    def json(self, schema: Any) -> Expression:
        def build() -> Expression:
            return either(self.plain(each) for each in self.reader.alternatives(schema))

        return self._rules.define((None if schema is True else self, key_of(schema)), build)

    def plain(self, schema: Schema, is_bare: bool = False) -> Expression:
        """Of one alternative. `is_bare`: a string has neither quotes nor escapes."""
        kind = schema["type"]
        is_bare &= kind == "string"
        self._pass_over(*(k for k in _IDLE.keys() & schema.keys() if schema[k] not in _IDLE[k]))
        if "enum" in schema:
            texts = (v if is_bare else _dump(v) for v in self._fitting(schema))
            return either(map(literal, texts))
        match kind:
            case "string":
                return self._string(schema, is_bare)
            case "integer" | "number":
                return numbers.number(self._rules, schema, self._step(schema))
            case "object":
                members = self.members(schema, self._json_member, _COMMA)
                return sequence('"{"', members, '"}"')
            case "array":
                return sequence('"["', self._items(schema), '"]"')
        return '("true" | "false")' if kind == "boolean" else '"null"'

    def members(self, schema: Schema, member: Member, separator: str) -> Expression:
        """An object's named keys, each at most once, and then any others that it takes."""
        self._pass_over(*(k for k in _IDLE.keys() & schema.keys() if schema[k] not in _IDLE[k]))
        required = frozenset(schema.get("required", ()))
        names = list(dict.fromkeys([*schema.get("properties", ()), *schema.get("required", ())]))
        named = {n: self._rules.named(member(n, property_of(schema, n))) for n in names}
        other = self._rules.named(either(member(*each) for each in _unnamed(schema, names)))
        fewest = int(schema.get("minProperties", 0))
        if fewest > max(len(required), 1):
            self._pass_over("minProperties")
        most_others = None
        if "maxProperties" in schema:
            most_others = max(schema["maxProperties"] - len(names), 0)
            if schema["maxProperties"] < len(names):
                self._pass_over("maxProperties")
        # In a fixed order, a model that starts with a later key loses the optional ones before it.
        is_ordered = len(names) > _MAX_UNORDERED or len(required) == len(names)
        scope = object()

        def after(left: tuple[str, ...], is_first: bool) -> Expression:
            def build() -> Expression:
                lead = EMPTY if is_first else separator
                if is_ordered and left:
                    taken = sequence(lead, named[left[0]], after(left[1:], False))
                    skipped = None if left[0] in required else after(left[1:], is_first)
                    return either((taken, skipped))
                options = [
                    sequence(lead, named[name], after(left[:i] + left[i + 1 :], False))
                    for i, name in enumerate(left)
                ]
                if required.isdisjoint(left):
                    least = max(fewest - len(names) * (not is_first), 0)
                    options.append(_listed(other, lead, separator, least, most_others))
                return either(options)

            return self._rules.define((scope, len(left) if is_ordered else left, is_first), build)

        if is_ordered:  # from the end, so that a long list of keys is not a deep recursion
            for start in range(len(names), 0, -1):
                after(tuple(names[start:]), False), after(tuple(names[start:]), True)
        return after(tuple(names), True)

    def _json_member(self, name: Key, schema: Any) -> Expression:
        if isinstance(name, str):
            return sequence(literal(f"{_dump(name)}: "), self.json(schema))
        if isinstance(name, list):
            key = sequence(_QUOTE, self._escaped.other_than(name), _QUOTE)
        else:
            key = self.json(name)
        return sequence(key, literal(": "), self.json(schema))

    def _items(self, schema: Schema) -> Expression:
        least, most = int(schema.get("minItems", 0)), _count(schema.get("maxItems"))
        if most is not None and most < least:
            return None
        firsts = [self.json(each) for each in schema.get("prefixItems", [])[:most]]
        num_left = None if most is None else most - len(firsts)
        item, lead = self.json(schema.get("items", True)), _COMMA if firsts else EMPTY
        tail = _listed(item, lead, _COMMA, max(least - len(firsts), 0), num_left)
        for index, first in reversed(list(enumerate(firsts))):
            tail = sequence(_COMMA if index else EMPTY, first, tail)
            tail = tail if index < least else optional(tail)
        return tail

    def _string(self, schema: Schema, is_bare: bool) -> Expression:
        strings = self._bare if is_bare else self._escaped
        least, most = int(schema.get("minLength", 0)), _count(schema.get("maxLength"))
        pattern = schema.get("pattern")
        if pattern is None and schema.get("format") in FORMATS:
            pattern = f"^({FORMATS[schema['format']]})$"
        elif "format" in schema:
            self._pass_over("format")
        if pattern is None:
            inside = strings.of_length(least, most)
        else:
            inside = strings.matching(pattern, least, most)
        return inside if is_bare else self._rules.named(sequence(_QUOTE, inside, _QUOTE))

    def _step(self, schema: Schema) -> Fraction | None:
        is_whole = schema["type"] == "integer"
        if "multipleOf" in schema:
            step = Fraction(str(schema["multipleOf"]))
            step = Fraction(step.numerator) if is_whole else step
            if numbers.can_enforce_step(step):
                return step
            self._pass_over("multipleOf")
            is_whole |= step.denominator == 1
        return Fraction(1) if is_whole else None

    def _fitting(self, schema: Schema) -> list[Any]:
        """The `enum`'s values that fit the other keywords. No client's regex or $ref is run."""
        checked = {k: v for k, v in schema.items() if k.startswith(("min", "max", "exclusive"))}
        checked |= {k: schema[k] for k in ("type", "multipleOf", "required") if k in schema}
        self._pass_over(*(schema.keys() - checked.keys() - {"enum"}))
        if checked == {"type": "string"}:
            return list(schema["enum"])
        return list(filter(Draft202012Validator(checked).is_valid, schema["enum"]))

    def _pass_over(self, *keywords: str) -> None:
        self.reader.unenforced.update(keywords)


def _unnamed(schema: Schema, names: list[str]) -> Iterator[tuple[Key, Any]]:
    """The kinds of key that an object takes beside its `names`, each with its value's schema."""
    given = schema.get("propertyNames", True)
    is_free = given in _IDLE["propertyNames"]
    for pattern, value in schema.get("patternProperties", {}).items():
        yield {"type": "string", "pattern": pattern}, value
    if is_open(schema):
        key: Key = names if is_free else {"type": "string", "allOf": [given]}
        yield key, schema.get("additionalProperties", True)


def _listed(
    item: Expression, lead: str, separator: str, least: int, most: int | None
) -> Expression:
    """From `least` to `most` of `item`, with `lead` before the first."""
    more = repeat(sequence(separator, item), max(least - 1, 0), None if most is None else most - 1)
    some = sequence(lead, item, more)
    return some if least else optional(some)


def _count(value: float | None) -> int | None:
    """Generators write a huge bound for "no limit"."""
    return None if value is None or value >= 1 << 24 else int(value)


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

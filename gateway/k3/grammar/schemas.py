"""A JSON schema as a list of plain alternatives: one type each, and no `$ref` or combinator."""

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations
from typing import Any
from urllib.parse import unquote

import orjson
from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from gateway.k3.grammar.rules import SchemaProblem

Schema = dict[str, Any]

TYPES = ("string", "number", "boolean", "null", "object", "array")
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "object": {
        *("properties", "required", "additionalProperties", "minProperties", "maxProperties"),
        *("patternProperties", "propertyNames", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    },
    "array": {
        *("items", "prefixItems", "minItems", "maxItems"),
        *("uniqueItems", "contains", "unevaluatedItems"),
    },
}
_KEYWORDS["integer"] = _KEYWORDS["number"]
_NEVER_ENFORCED = {"not", "if", "$dynamicRef", "$recursiveRef"}
_MAX_ALTERNATIVES = 2048
_MAX_STEPS = 200_000
_TYPE_NAMES = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}


def type_of(value: Any) -> str:
    """As K3 labels an argument."""
    return _TYPE_NAMES.get(type(value), "number")


def key_of(value: Any) -> bytes:
    return orjson.dumps(value)


class SchemaReader:
    """Reads the parts of one valid schema, and collects the keywords that it had to pass over."""

    def __init__(self, root: Any) -> None:
        self._root, self._num_steps = root, 0
        self.unenforced: set[str] = set()

    def alternatives(self, schema: Any, refs: tuple[str, ...] = ()) -> list[Schema]:
        """Raises SchemaProblem. `refs` are those that led here without passing a value."""
        self._num_steps += 1
        if self._num_steps > _MAX_STEPS:
            raise SchemaProblem("is too large to enforce")
        if not isinstance(schema, dict):
            return [{"type": name} for name in TYPES] if schema else []
        self.unenforced |= _NEVER_ENFORCED & schema.keys()
        found = list(_by_type(schema))
        if "$ref" in schema:
            if (ref := schema["$ref"]) in refs:
                raise SchemaProblem(f"has a $ref that only leads to itself: {ref[:80]}")
            found = self._both(found, self.alternatives(self._resolve(ref), (*refs, ref)))
        for part in schema.get("allOf", ()):
            found = self._both(found, self.alternatives(part, refs))
        for name in ("anyOf", "oneOf"):
            if name in schema:
                branches = [self._both(found, self.alternatives(s, refs)) for s in schema[name]]
                found = _bounded([each for branch in branches for each in branch])
                if name == "oneOf" and not self._are_disjoint(branches):
                    self.unenforced.add(name)
        return found

    @cached_property
    def _resolver(self) -> Any:
        root = Resource.from_contents(self._root, default_specification=DRAFT202012)
        return Registry().resolver_with_root(root)

    def _resolve(self, ref: str) -> Any:
        target = self._root
        try:
            start, *steps = unquote(ref).split("/")
            if start != "#":  # an anchor, or the `$id` of a part
                target, steps = self._resolver.lookup(ref).contents, []
            for step in steps:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError, Unresolvable):
            target = None
        if not isinstance(target, dict | bool):
            raise SchemaProblem(f"has a $ref to no schema inside itself: {ref[:80]}")
        return target

    def _both(self, firsts: list[Schema], seconds: list[Schema]) -> list[Schema]:
        self._num_steps += len(firsts) * len(seconds) // len(TYPES)
        if self._num_steps > _MAX_STEPS:
            raise SchemaProblem("is too large to enforce")
        merged = (self._merge(first, second) for first in firsts for second in seconds)
        return _bounded([each for each in merged if each is not None])

    def _merge(self, first: Schema, second: Schema) -> Schema | None:
        types = {first["type"], second["type"]}
        if len(types) > 1 and types != {"integer", "number"}:
            return None
        merged = first | second | {"type": min(types)}
        for name in (first.keys() & second.keys()) - {"type", "properties"}:
            a, b = first[name], second[name]
            if name == "enum":
                keys = set(map(key_of, b))
                merged[name] = [value for value in a if key_of(value) in keys]
            elif name == "required":
                merged[name] = list(dict.fromkeys(a + b))
            elif name.startswith(("min", "exclusiveMin")):
                merged[name] = max(a, b)
            elif name.startswith(("max", "exclusiveMax")):
                merged[name] = min(a, b)
            elif name in ("items", "additionalProperties"):
                merged[name] = _all_of(a, b)
            elif a != b:
                self.unenforced.add(name)
        if "properties" in merged:
            names = first.get("properties", {}) | second.get("properties", {})
            merged["properties"] = {
                name: _all_of(property_of(first, name), property_of(second, name)) for name in names
            }
        if "prefixItems" in merged:
            other = first if "prefixItems" in second else second
            if "prefixItems" not in other:
                items = other.get("items", True)
                merged["prefixItems"] = [_all_of(each, items) for each in merged["prefixItems"]]
        return None if merged.get("enum") == [] else merged

    def _are_disjoint(self, branches: list[list[Schema]]) -> bool:
        pairs = ((a, b) for one, other in combinations(branches, 2) for a in one for b in other)
        return all(self._excludes(a, b) and self._excludes(b, a) for a, b in pairs)

    def _excludes(self, written: Schema, other: Schema) -> bool:
        """Whether no value that the grammar writes for `written` can fit `other`."""
        if self._merge(written, other) is None:
            return True
        if written["type"] != "object" or "enum" in written:
            return False
        required = written.get("required", [])
        if not is_open(written):
            known = {*written.get("properties", ()), *required}
            if not known.issuperset(other.get("required", ())):
                return True
        return any(
            not self._both(*(self._shallow(property_of(s, name)) for s in (written, other)))
            for name in required
        )

    def _shallow(self, schema: Any) -> list[Schema]:
        """Like `alternatives`, but it takes a `oneOf` for any value, and so cannot loop."""
        target = schema
        if isinstance(schema, dict) and "$ref" in schema:
            target = self._resolve(schema["$ref"])
        return list(_by_type(target)) if isinstance(target, dict) else self.alternatives(target)


def property_of(schema: Schema, name: str) -> Any:
    # Whether `name` matches a client's pattern is not asked here.
    other = bool(schema.get("patternProperties")) or schema.get("additionalProperties", True)
    return schema.get("properties", {}).get(name, other)


def is_open(schema: Schema) -> bool:
    """Whether the grammar writes keys that `schema` does not name."""
    if schema.get("unevaluatedProperties") is False and "additionalProperties" not in schema:
        return False
    has_enough = len(schema.get("properties", ())) >= schema.get("minProperties", 0)
    names_keys = bool(schema.get("patternProperties")) or ("properties" in schema and has_enough)
    return schema.get("additionalProperties", not names_keys) is not False


def _by_type(schema: Schema) -> Iterator[Schema]:
    if isinstance(schema.get("items"), list):  # a tuple, before 2020
        rest = schema.get("additionalItems", True)
        schema = schema | {"prefixItems": schema["items"], "items": rest}
    given = schema.get("type", TYPES)
    types = [given] if isinstance(given, str) else list(given)
    if schema.get("nullable") is True and "null" not in types:  # OpenAPI's spelling
        types.append("null")
    values = schema.get("enum")
    if "const" in schema:
        values = [schema["const"]] if values is None or schema["const"] in values else []
    for name in types:
        plain = {key: schema[key] for key in _KEYWORDS.get(name, set()) & schema.keys()}
        if values is not None:
            label = "number" if name == "integer" else name
            plain["enum"] = [value for value in values if type_of(value) == label]
        if plain.get("enum") != []:
            yield plain | {"type": name}


def _all_of(first: Any, second: Any) -> Any:
    if first is False or second is False:
        return False
    if first is True or first == second:
        return second
    return first if second is True else {"allOf": [first, second]}


def _bounded(alternatives: list[Schema]) -> list[Schema]:
    if len(alternatives) > _MAX_ALTERNATIVES:
        raise SchemaProblem(f"has over {_MAX_ALTERNATIVES} alternatives in one place")
    return alternatives

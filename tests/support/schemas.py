"""Generated JSON schemas, each of which admits some value."""

from hypothesis import strategies as st

NAMES = st.sampled_from(["a", "b", "ab", "path", 'q"&', "é"])
PATTERNS = [r"^[a-c]{2,4}$", r"^\d+-\w$", r'^a.["\\]$', "^(x|yz)$|^k$", r"^[^a]\S$"]
DEFINITIONS = {
    "point": {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]},
    "list": {
        "type": "object",
        "properties": {"next": {"anyOf": [{"$ref": "#/$defs/list"}, {"type": "null"}]}},
        "required": ["next"],
        "additionalProperties": False,
    },
}


def _tagged(tag):
    return {"type": "object", "properties": {"kind": {"const": tag}}, "required": ["kind"]}


LEAVES = st.one_of(
    st.sampled_from(
        [
            *({"type": name} for name in ("string", "boolean", "null", "integer", "number")),
            {"type": ["integer", "null"]},
            {"enum": ["a", 1, None, "<|sep|>", [1, {"k": "é"}]]},
            {"type": "string", "enum": ["a", "long", 3], "maxLength": 2},
            {"type": "string", "pattern": "^[a-z]+$", "minLength": 2, "maxLength": 3},
            {"type": "string", "pattern": "^id", "maxLength": 4},
            {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
            {"type": "number", "minimum": -2.5, "maximum": 12.25},
            {"type": "number", "minimum": -1, "exclusiveMaximum": 30, "multipleOf": 0.25},
            {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 5}]},
            {"allOf": [{"$ref": "#/$defs/point"}, _tagged("p")]},
            {"oneOf": [_tagged("a"), _tagged("b"), {"type": "boolean"}]},
            {"type": "array", "prefixItems": [{"const": 1}, {"type": "null"}], "items": False},
            {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 1},
            *({"$ref": f"#/$defs/{name}"} for name in DEFINITIONS),
            *({"type": "string", "format": name} for name in ("date", "uuid", "ipv4")),
        ]
    ),
    st.builds(lambda pattern: {"type": "string", "pattern": pattern}, st.sampled_from(PATTERNS)),
    st.builds(lambda n: {"type": "string", "minLength": n, "maxLength": n + 2}, st.integers(0, 3)),
    st.builds(
        lambda low, span, step: {
            "type": "integer",
            "minimum": low,
            "exclusiveMaximum": low + span + step,
            "multipleOf": step,
        },
        *(st.integers(-300, 300), st.integers(0, 500), st.sampled_from([1, 3, 7, 10])),
    ),
)


@st.composite
def objects(draw, values):
    properties = draw(st.dictionaries(NAMES, values, min_size=1, max_size=3))
    required = [name for name in properties if draw(st.integers(0, 3)) < 3]
    closed = draw(st.sampled_from([{"additionalProperties": False}, {}]))
    return {"type": "object", "properties": properties, "required": required, **closed}


VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        objects(inner),
        st.builds(lambda each: {"anyOf": [each, {"type": "null"}]}, inner),
        st.builds(
            lambda each, n: {"type": "array", "items": each, "minItems": n, "maxItems": 2},
            *(inner, st.integers(0, 2)),
        ),
    ),
    max_leaves=3,
)
SCHEMAS = objects(VALUES).map(lambda schema: schema | {"$defs": DEFINITIONS})


def without_repeats(pairs):
    """An `object_pairs_hook`."""
    assert len(dict(pairs)) == len(pairs), pairs
    return dict(pairs)

"""The answer's grammar, as a worker compiles it, under a sampler that takes any allowed token."""

import json
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from gateway.errors import ApiError
from gateway.k3.answer import AnswerReader
from gateway.k3.grammar.answer import AnswerGrammar, AnswerShape, Constraint, MarkerIds
from gateway.k3.markup import MarkupDecoder
from tests.support.agents import SCHEMA, answer_with, call_of
from tests.support.schemas import SCHEMAS, without_repeats
from tests.support.scripted_router import TABLE, tokens_of

IDS, END = MarkerIds(256, 257, 258, range(256, 320)), 259
READ = Constraint("tools", SCHEMA, "read")
LOOSE = Constraint("tools", True, "loose")
FORMAT = Constraint("response_format", SCHEMA)


def write(**shape):
    return AnswerGrammar(AnswerShape(**shape), IDS, set()).whole()


def holding(schema):
    wrapped = {"type": "object", "properties": {"k": schema}, "required": ["k"]}
    return [Constraint("tools", wrapped, "f")]


@pytest.fixture(scope="module")
def compile_grammar():
    from types import SimpleNamespace

    from transformers import AutoTokenizer
    from vllm.config import StructuredOutputsConfig
    from vllm.v1.structured_output.backend_types import StructuredOutputOptions

    from engine_host.vllm_adapter.marker_tokens import MarkerAwareBackend
    from k3_cpu.checkpoints.store import ensure_checkpoint

    tokenizer = AutoTokenizer.from_pretrained(ensure_checkpoint("k3-mini"), trust_remote_code=True)
    config = SimpleNamespace(
        structured_outputs_config=StructuredOutputsConfig(),
        model_config=None,
        speculative_config=None,
    )
    backend = MarkerAwareBackend(config, tokenizer=tokenizer, vocab_size=320)

    def compiled(**shape):
        tag = {"type": "structural_tag", "format": {"type": "grammar", "grammar": write(**shape)}}
        kind = StructuredOutputOptions.STRUCTURAL_TAG
        return backend.compile_grammar(kind, json.dumps(tag), stop_token_ids={END})

    return compiled


def sample(grammar, chance):
    """An answer's tokens. It leans to closers and quotes, so that it ends."""
    import numpy as np
    import xgrammar

    mask, tokens = xgrammar.allocate_token_bitmask(1, 320), []
    while END not in tokens[-1:]:
        grammar.fill_bitmask(mask, 0)
        allowed = np.flatnonzero(np.unpackbits(mask.numpy().view(np.uint8), bitorder="little"))
        assert len(allowed), f"a dead end after {bytes(t for t in tokens if t < 256)}"
        endings = [token for token in allowed if token > 255 or token in b'"]},\\']
        plain = [token for token in allowed if token < 128]
        tokens.append(int(chance.choice(chance.choice([endings, plain, []]) or allowed)))
        assert grammar.accept_tokens("", tokens[-1:])
    return tokens


@pytest.mark.engine
def test_whatever_the_grammar_allows_is_valid_by_the_schema(compile_grammar):
    @settings(
        derandomize=True,
        deadline=None,
        max_examples=80,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(SCHEMAS, st.booleans())
    def check(schema, is_thinking):
        grammar = compile_grammar(
            is_thinking=is_thinking,
            tools=[Constraint("tools", schema, "f")],
            format=Constraint("response_format", schema),
            is_parallel=False,
        )
        checker = Draft202012Validator.FORMAT_CHECKER
        for seed in range(3):
            grammar.reset()
            text = "".join(map(MarkupDecoder(TABLE).decode, sample(grammar, random.Random(seed))))
            piece = AnswerReader(is_thinking).read(text, is_whole=True)
            values = [call.arguments for call in piece.calls] + [piece.content] * bool(
                piece.content
            )
            assert values
            for value in values:
                parsed = json.loads(value, object_pairs_hook=without_repeats)
                Draft202012Validator(schema, format_checker=checker).validate(parsed)

    check()


def plain(text):
    return f"why⟦think⟩⟨response⟩{text}⟦response⟩⟦message⟩∎"


def calling(*arguments, tool="f"):
    inside = "".join(f'⟨argument key="{k}" type="{t}"⟩{v}⟦argument⟩' for k, t, v in arguments)
    return answer_with(f'⟨call tool="{tool}" index="1"⟩{inside}⟦call⟩', text="")


ONE, JSON = answer_with(call_of("a"), text=""), '{"path": "<|close|>"}'
TEN = answer_with(*(call_of("a", index) for index in range(1, 11)))
PAIR = {"type": "object", "properties": {"a": {"type": "null"}, "b": {"type": "null"}}}
A, B = ("a", "null", "null"), ("b", "null", "null")
BY_PATTERN = {"type": "object", "patternProperties": {"^x-": {"type": "null"}}}
KEYWORDS = [  # a schema, the type of its values, some that are admitted, and some that are not
    (
        {"multipleOf": 0.01, "minimum": -1},
        "number",
        ["0.07", "-0.5", "12", "3.10"],
        ["0.001", "-1.01"],
    ),
    ({"multipleOf": 2.5}, "number", ["0", "5", "7.5", "-10.0"], ["1", "2.4", ".5", "02.5"]),
    ({"type": "integer", "multipleOf": 1.5}, "number", ["3", "-6"], ["1.5", "4"]),
    ({"type": "number", "minimum": 0}, "number", ["6.02e23", "1e+21"], ["-1e3"]),
    ({"pattern": r"^\p{Lu}[\p{L}-]*$"}, "string", ["Éa-字"], ["é", "A1"]),
    ({"pattern": r"^(?!\.)[a-z.]+$"}, "string", ["a.b"], ["A"]),
    ({"pattern": "^a+b+$", "maxLength": 5}, "string", ["aab"], ["ba"]),
    (BY_PATTERN, "object", ["{}", '{"x-a": null, "x-b": null}'], ['{"y": null}', '{"x-a": 1}']),
    ({"propertyNames": {"enum": ["a"]}}, "object", ['{"a": 1}'], ['{"b": 1}']),
    ({"minProperties": 2}, "object", ['{"a": 1, "b": 1}'], ['{"a": 1}']),
    (
        {"$anchor": "it", "type": "array", "items": {"$ref": "#it"}},
        "array",
        ["[[], [[]]]"],
        ["[1]"],
    ),
]
CASES = [
    ({"tools": [READ]}, [plain("hi <|close|>response<|sep|>"), ONE, TEN], [calling(tool="read")]),
    ({"tools": [READ]}, [], [ONE.replace('index="1"', 'index="2"'), ONE.replace("read", "rm")]),
    ({"tools": [READ]}, [], ["why∎", ONE.replace("⟦call⟩", "<|close|>call<|sep|>")]),
    ({"tools": [READ], "is_parallel": False}, [ONE, plain("hi")], [TEN]),
    ({"tools": [READ], "needs_call": True}, [ONE], [plain(""), answer_with(call_of("a"))]),
    ({}, [plain("hi")], [ONE]),
    (
        {"tools": [READ], "format": FORMAT},
        [plain(JSON), ONE, answer_with(call_of("a"), text=JSON)],
        [plain("hi"), plain(""), plain("{}"), plain('{"path": "⟦"}')],
    ),
    ({"tools": [READ], "format": FORMAT, "needs_call": True}, [ONE], [plain(JSON)]),
    ({"tools": [READ, LOOSE]}, [calling(("x", "array", '[1, {"y": 2e-3}]'), tool="loose")], []),
    (
        {"tools": [Constraint("tools", PAIR, "f")]},
        [calling(), calling(A, B), calling(B, A)],
        [calling(A, A), calling(("c", "null", "null")), calling(("a", "string", "null"))],
    ),
    (
        {"tools": holding({"type": "number", "exclusiveMinimum": -1.5, "maximum": 10})},
        [calling(("k", "number", n)) for n in ("-1.49", "0", "1.50", "10.0", "1e-05")],
        [calling(("k", "number", n)) for n in ("-1.5", "10.01", "11", "01")],
    ),
    (
        {"tools": holding({"type": "string", "pattern": "b+c"})},
        [calling(("k", "string", "a\nbbc d"))],
        [calling(("k", "string", "ac"))],
    ),
    *(
        ({"tools": holding(schema)}, *([calling(("k", kind, v)) for v in each] for each in values))
        for schema, kind, *values in KEYWORDS
    ),
    ({"has_thinking_budget": True}, [plain("").replace("why", "why⟦thi")], []),
]


@pytest.mark.engine
@pytest.mark.parametrize(("shape", "admitted", "refused"), CASES)
def test_the_grammar_admits_what_was_asked_for(compile_grammar, shape, admitted, refused):
    grammar = compile_grammar(is_thinking=True, **shape)
    for answer in (*admitted, *refused):
        grammar.reset()
        assert grammar.accept_tokens("", tokens_of(answer)) == (answer in admitted), answer


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "number", "multipleOf": 3600}, "multipleOf"),
        ({"type": "array", "items": {"type": "string", "pattern": r"^(a)\1$"}}, "pattern"),
        ({"type": "string", "pattern": "^(?!a)"}, "pattern"),
        ({"type": "string", "pattern": "^a+b+$", "maxLength": 5}, "maxLength"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"not": {"type": "null"}}, "not"),
        ({"type": "object", "patternProperties": {"^a": {"type": "null"}}}, "patternProperties"),
    ],
)
def test_a_keyword_that_the_grammar_cannot_hold_is_named_and_left_to_the_check(schema, keyword):
    tools, ignored = holding(schema), set()
    grammar = AnswerGrammar(AnswerShape(tools=[READ, *tools]), IDS, ignored)
    grammar.whole()
    assert (ignored, grammar.unheld) == ({f"tools.f.{keyword}"}, tools)


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/properties/k"},
        {"$ref": "other.json"},
        {"$ref": "#/required"},
        {"type": "integer", "minimum": 2, "maximum": 1},
        False,
    ],
)
def test_a_schema_without_a_value_is_refused(schema):
    with pytest.raises(ApiError, match="tool 'f'"):
        write(tools=holding(schema))

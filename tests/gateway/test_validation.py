"""The check of a finished value, for the keywords that no grammar holds."""

import json
import re

import pytest

from gateway.k3.grammar.answer import Constraint
from gateway.k3.grammar.patterns import in_python
from gateway.k3.markup import MarkupDecoder
from gateway.k3.validation import FinishedValue, ValueCollector, find_violation
from tests.support.agents import answer_with, call_of
from tests.support.scripted_router import TABLE, tokens_of

DRAFT7 = "http://json-schema.org/draft-07/schema#"


@pytest.mark.parametrize(
    ("schema", "good", "bad", "violation"),
    [
        ({"uniqueItems": True}, "[1, 2]", "[1, 1.0]", "`uniqueItems` at $"),
        ({"items": {"multipleOf": 0.07}}, "[0.21, 7e1]", "[0.22]", "`multipleOf` at $[0]"),
        ({"pattern": r"^(?!x)\p{Lu}\W$"}, '"Éé"', '"éé"', "`pattern` at $"),
        ({"type": "string", "nullable": True}, "null", "1", "`type` at $"),
        ({"items": [{"not": {"const": 1}}]}, "[2, 1]", "[1]", "`not` at $[0]"),
        (
            {"$schema": DRAFT7, "items": {"$ref": "#"}, "pattern": r"^\p{L}$"},
            *('[["é"]]', '[["1"]]', "`pattern` at $[0][0]"),
        ),
    ],
)
def test_a_value_is_checked_against_its_whole_schema(schema, good, bad, violation):
    wanted = Constraint("response_format", schema)
    assert find_violation(FinishedValue(wanted, good)) is None
    assert find_violation(FinishedValue(wanted, bad)) == violation


def test_a_ref_to_another_document_is_not_fetched(tmp_path):
    (tmp_path / "never.json").write_text(json.dumps({"not": {}}))
    wanted = Constraint("tools", {"$ref": (tmp_path / "never.json").as_uri()})
    assert find_violation(FinishedValue(wanted, "1")) is None


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_each_whole_value_is_given_out_once_and_a_cut_one_never(step):
    other = call_of("b", 2).replace("read", "free")
    answer = answer_with(call_of("a"), other, call_of("c", 3), text="[1]")
    wanted = [Constraint("response_format", {}), Constraint("tools", {}, "read")]
    expected = ["[1]", '{"path": "a"}', '{"path": "c"}']
    for text, num_whole in ((answer, 3), (answer.rpartition("⟦call")[0], 2), (answer[:35], 0)):
        pieces = list(map(MarkupDecoder(TABLE).decode, tokens_of(text)))
        collector, found = ValueCollector(wanted, is_thinking=True), []
        for start in range(0, len(pieces), step):
            has_ended = text == answer and start + step >= len(pieces)
            found += collector.read("".join(pieces[start : start + step]), has_ended)
        assert [value.text for value in found] == expected[:num_whole]


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"[\p{Lu}\d]\P{L}\p{Han}", "É1字", "é1字"),
        (r"(?<word>a)[(?<b]\u{1F600}", "a<😀", "aP😀"),
        (r"\\p{2}[^]", "\\pp\n", "pp\n"),
    ],
)
def test_javascripts_patterns_mean_the_same_in_python(pattern, good, bad):
    assert re.fullmatch(in_python(pattern), good) and not re.fullmatch(in_python(pattern), bad)

import json

import pytest

from gateway.k3.answer import AnswerReader
from gateway.k3.markup import MarkupDecoder
from tests.support.agents import call_of
from tests.support.scripted_router import TABLE, tokens_of

A, B = call_of("a"), call_of("b", 2)
BOTH = [("read", {"path": "a"}), ("read", {"path": "b"})]
SPELLED = "<|close|>argument<|sep|><|open|>tools<|sep|><|end_of_msg|>"


def typed(kind, value):
    return f'⟦think⟩⟨tools⟩⟨call tool="f"⟩⟨argument key="k" type="{kind}"⟩{value}⟦argument⟩⟦call⟩∎'


CASES = {
    "plain": ("why⟦think⟩⟨response⟩héllo 😀⟦response⟩⟦message⟩∎", "why", "héllo 😀", []),
    "calls": (f"w⟦think⟩⟨response⟩t⟦response⟩⟨tools⟩{A}{B}⟦tools⟩⟦message⟩∎", "w", "t", BOTH),
    "no think closer": (f"w⟨response⟩t⟦response⟩⟨tools⟩{A}{B}⟦tools⟩∎", "w", "t", BOTH),
    "no response closer": (f"w⟦think⟩⟨response⟩t⟨tools⟩{A}{B}⟦tools⟩∎", "w", "t", BOTH),
    "tools from the reasoning": (f"w⟨tools⟩{A}\n{B}∎", "w", "", BOTH),
    "no closers in calls": (f"⟨tools⟩{A}{B}∎".replace("⟦argument⟩⟦call⟩", ""), "", "", BOTH),
    "no response opener": ('w⟦think⟩{"a": 1}∎', "w", '{"a": 1}', []),
    "spellings are text": (
        f"{SPELLED}⟦think⟩⟨response⟩{SPELLED}⟨tools⟩{call_of(SPELLED)}∎",
        *(SPELLED, SPELLED, [("read", {"path": SPELLED})]),
    ),
    "cut inside a marker": ("w⟦thi", "w", "", []),
    "no arguments": ('⟨call tool="a&quot;&amp;"⟩⟦call⟩∎', "", "", [('a"&', {})]),
    "whole JSON": ('⟨call tool="f"⟩⟨json type="object"⟩{"k": 1}⟦json⟩∎', "", "", [("f", {"k": 1})]),
    "escapes": (typed("string", '"\\\n'), "", "", [("f", {"k": '"\\\n'})]),
    "number": (typed("number", "1.50"), "", "", [("f", {"k": 1.5})]),
    "not a number": (typed("number", "NaN"), "", "", [("f", {"k": "NaN"})]),
    "array": (typed("array", ' [1, {"a": "é"}]'), "", "", [("f", {"k": [1, {"a": "é"}]})]),
}


def read(tokens, cuts, is_whole=True):
    decoder = MarkupDecoder(TABLE)
    reader, reasoning, content, calls = AnswerReader(True), "", "", []
    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        text = "".join(map(decoder.decode, tokens[start:end]))
        piece = reader.read(text, end is None and is_whole)
        reasoning, content = reasoning + piece.reasoning, content + piece.content
        for call in piece.calls:
            if call.name:
                calls.append([call.name, ""])
            calls[call.index][1] += call.arguments
    return reasoning, content, calls


@pytest.mark.parametrize("case", CASES)
def test_an_answer_reads_the_same_however_it_is_split(case):
    text, *expected = CASES[case]
    tokens = tokens_of(text)
    reasoning, content, calls = whole = read(tokens, [])
    assert [reasoning, content, [(name, json.loads(text)) for name, text in calls]] == expected
    for cuts in (*([cut] for cut in range(len(tokens))), list(range(len(tokens)))):
        assert read(tokens, cuts) == whole


def test_a_call_that_was_cut_off_is_not_valid_json():
    *_, calls = read(tokens_of(call_of("rm -r /tmp/x").partition("tmp")[0]), [], is_whole=False)
    assert calls == [["read", '{"path": "rm -r /']]

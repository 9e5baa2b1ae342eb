import json
import sys

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster_api.config.gateway import Limits
from gateway.body import parse_body
from gateway.errors import ApiError
from gateway.long_text import join_text
from gateway.sliced_json import SlicedParser, count_bytes, load_json

TEXTS = st.text(st.sampled_from('a u"\\,:[]{}\né中😀\ud83d\ude00'), max_size=40)
VALUES = st.recursive(
    st.one_of(TEXTS, st.none(), st.booleans(), st.integers(-999, 999), st.just(0.5)),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(TEXTS, inner, max_size=4),
)
SLICE_BYTES = st.integers(13, 40)
EXAMPLES = settings(derandomize=True, deadline=None, max_examples=400, database=None)
LARGE_BYTES, DEPTH = 3 << 20, 64


@st.composite
def documents(draw):
    options = {"ensure_ascii": draw(st.booleans()), "indent": draw(st.sampled_from([None, 1, 30]))}
    return json.dumps(draw(VALUES), **options).encode(errors="backslashreplace")


def outcome(parse):
    try:
        return repr(parse())  # with the order of keys
    except ValueError:
        return "refused"


def assert_as_whole(data, slice_bytes):
    sliced = outcome(lambda: SlicedParser(data, DEPTH, slice_bytes).parse())
    assert sliced == outcome(lambda: load_json(data, DEPTH))


@EXAMPLES
@given(documents(), SLICE_BYTES)
def test_slices_give_the_value_of_the_whole(data, slice_bytes):
    assert repr(SlicedParser(bytearray(data), DEPTH, slice_bytes).parse()) == repr(
        load_json(data, DEPTH)
    )


@EXAMPLES
@given(documents(), SLICE_BYTES, st.data())
def test_a_damaged_text_is_read_or_refused_as_the_whole_is(data, slice_bytes, choices):
    place, num_lost = choices.draw(st.integers(0, len(data))), choices.draw(st.integers(0, 1))
    added = choices.draw(st.sampled_from([b" ", *(bytes([each]) for each in b'"\\,:[]{}0\xe4')]))
    assert_as_whole(data[:place] + added + data[place + num_lost :], slice_bytes)


@pytest.mark.parametrize(
    "text",
    [
        *("[_]", "{_}", "[_,1]", "[1,_]", "[1,_,2]", "[1_2]", "[1]_[2]", "[1,_2}", "_"),
        *('{"a":1,_}', '{"a"_}', '{"a":_}', "{1_:2}", '{"a":1,"b":2,"a":_3}', '"a"_"b"'),
    ],
)
def test_a_cut_hides_no_fault(text):
    assert_as_whole(text.replace("_", " " * 50).encode(), 16)


@pytest.mark.parametrize(
    "value",
    ['a "word"\n' * 400_000 + "😀", list(range(600_000)), [{"a": "b" * 100}] * 30_000],
    ids=["string", "numbers", "objects"],
)
def test_no_call_gets_more_than_a_slice_of_a_large_body(value, monkeypatch):
    data, sizes, loads = orjson.dumps({"a": value}), [], orjson.loads
    monkeypatch.setattr(orjson, "loads", lambda text: sizes.append(len(text)) or loads(text))
    assert parse_body(data, Limits()) == {"a": value}
    assert len(data) > LARGE_BYTES and max(sizes) <= (1 << 18) + 2


@pytest.mark.parametrize(
    ("start", "filler", "end", "problem"),
    [
        (b'{"a":"', b"x", b'","b":x}', f"not valid JSON.*near byte {LARGE_BYTES + 12}"),
        (b"{", b":", b"}", "more colons than members"),
        (b"[" * 65, b" ", b"]" * 65, "nesting"),
        (b"[" * 5000, b" ", b"]" * 5000, "nesting"),
    ],
    ids=["value", "colons", "deep", "very deep"],
)
def test_a_large_body_is_refused_with_its_fault(start, filler, end, problem):
    data = bytearray(start + filler * LARGE_BYTES + end)
    with pytest.raises(ApiError, match=problem) as refusal:
        parse_body(data, Limits())
    assert refusal.value.status == 400
    data.clear()  # which fails while anything has a view of it


def test_bytes_are_counted_across_slices():
    assert count_bytes(b"[a,{" * 100_001, b"[{") == 200_002


@given(st.lists(st.text()))
@EXAMPLES
def test_a_joined_text_is_an_ordinary_string(pieces):
    expected = "".join(pieces)
    joined = join_text(lambda: pieces)
    assert (joined, hash(joined), joined.isascii()) == (
        expected,
        hash(expected),
        expected.isascii(),
    )


def test_a_joined_text_has_no_reference_left_over():
    joined, expected = join_text(lambda: ["ab", "cd"]), "".join(["ab", "cd"])
    assert sys.getrefcount(joined) == sys.getrefcount(expected)

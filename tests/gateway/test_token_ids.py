import pytest

from cluster_api.config.gateway import Limits
from gateway.body import parse_body
from gateway.errors import ApiError
from gateway.token_ids import as_packed, by_largest, read_token_ids


@pytest.mark.parametrize(
    ("given", "checked"),
    [([3, 900, 7], [900]), ([3, -1], [3, -1]), ([1 << 40], [1 << 40]), ((1, 2), (1, 2)), ([], [])],
)
def test_an_id_out_of_range_always_reaches_the_check(given, checked):
    seen = []
    by_largest(seen.append)(given)
    assert seen == [checked]


def test_nesting_is_refused_just_past_its_limit():
    def nested(depth):
        return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"

    assert parse_body(nested(8), Limits(nesting=8))
    assert parse_body(b'{"wide":[[],[]],' + nested(8)[1:], Limits(nesting=8))
    with pytest.raises(ApiError, match="nesting"):
        parse_body(nested(9), Limits(nesting=8))


def test_a_prompt_is_packed_whole_across_slices():
    given = list(range(600_000))
    token_ids = read_token_ids(given)
    assert token_ids == given == as_packed(token_ids).tolist()
    assert as_packed(token_ids[-2:]).tolist() == given[-2:]
    assert read_token_ids([*given, -1]) is None

import pytest

from cluster_api.config.gateway import Limits
from gateway.body import parse_body
from gateway.errors import ApiError
from gateway.token_ids import by_largest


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

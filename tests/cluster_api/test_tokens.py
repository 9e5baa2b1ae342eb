import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster_api.proto import generation_pb2 as pb
from cluster_api.tokens import as_output, is_bare, pack_outputs, read_tokens


@given(st.lists(st.tuples(st.sampled_from("abc"), st.booleans())))
def test_each_request_keeps_its_order_in_a_batch(kinds):
    items = [
        (name, number) if is_token else as_output((name, number))
        for number, (name, is_token) in enumerate(kinds)
    ]
    batch = pack_outputs(items)
    read = [*map(as_output, read_tokens(batch.tokens)), *batch.outputs]
    assert sorted(read, key=lambda output: output.request_id) == sorted(
        map(as_output, items), key=lambda output: output.request_id
    )


def test_tokens_before_an_ending_travel_as_columns():
    batch = pack_outputs([("a", 1), ("b", 0), pb.Output(request_id="a", finish=pb.FINISH_STOP)])
    assert list(read_tokens(batch.tokens)) == [("a", 1), ("b", 0)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"token_ids": [0]}, True),
        ({"token_ids": [1, 2]}, False),
        ({"finish": pb.FINISH_STOP}, False),
        ({"token_ids": [1], "finish": pb.FINISH_STOP}, False),
        ({"token_ids": [1], "logprobs": [{}]}, False),
        ({"token_ids": [1], "reuse": {}}, False),
    ],
)
def test_only_a_lone_token_is_bare(fields, expected):
    assert is_bare(pb.Output(request_id="a", **fields)) == expected

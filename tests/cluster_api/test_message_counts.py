import asyncio

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster_api.message_counts import MAX_ENTRIES, MAX_VALUES, check_counts
from cluster_api.proto.generation_pb2 import GenerateRequest
from cluster_api.proto.text_pb2 import ChatRequest

LONG = GenerateRequest(packed_token_ids=bytes(1 << 19)).SerializeToString()
ONE_TOKEN = b"\x10\x41"  # as an encoder that does not pack lists sends it


def check(message, *limit):
    return check_counts(message.SerializeToString(), message.DESCRIPTOR, *limit)


async def test_the_longest_valid_requests_pass():
    await check(GenerateRequest(token_ids=[163_839] * (1 << 20), sampling={"temperature": 1}))
    await check(GenerateRequest(packed_token_ids=bytes(1 << 23), sampling={"regex": "a" * 10**6}))
    await check(ChatRequest(messages=[{"role": "user", "content": "a" * 100}] * 50_000))


@pytest.mark.parametrize("name", ["token_ids", "checkpoints", "output_token_ids"])
async def test_numbers_are_counted_exactly_whatever_their_width(name):
    request = GenerateRequest(**{name: [1, 300, 70_000, 2**32 - 1] * 50_000})
    await check(request, 200_000)
    with pytest.raises(DecodeError, match=f"^{name}: .* over the limit of 199999 values"):
        await check(request, 199_999)


async def test_a_list_counts_inside_another_message_and_when_it_is_not_packed():
    with pytest.raises(DecodeError, match=r"^stop_token_ids: "):
        await check(GenerateRequest(sampling={"stop_token_ids": bytes(MAX_VALUES)}))
    await check_counts(LONG + ONE_TOKEN * 999, GenerateRequest.DESCRIPTOR, 1000)
    with pytest.raises(DecodeError, match=r"^token_ids: "):
        await check_counts(LONG + ONE_TOKEN * 1000, GenerateRequest.DESCRIPTOR, 1000)


@pytest.mark.parametrize(
    ("name", "one"),
    [
        ("logit_bias", GenerateRequest(sampling={"logit_bias": {1: 1}})),
        ("messages", ChatRequest(messages=[{}])),
        ("stop", ChatRequest(stop=[""])),
    ],
)
async def test_entries_have_a_lower_limit_and_the_loop_runs_while_they_are_counted(name, one):
    data = one.SerializeToString() * (MAX_ENTRIES + 1)
    counting, num_turns = asyncio.ensure_future(check_counts(data, one.DESCRIPTOR)), 0
    while not counting.done():
        num_turns += 1
        await asyncio.sleep(0)
    with pytest.raises(DecodeError, match=f"^({name}|sampling): .* {MAX_ENTRIES} entries"):
        counting.result()
    assert num_turns > 100


@settings(max_examples=300, deadline=None)
@given(st.binary(max_size=12))
def test_it_refuses_no_bytes_that_protobuf_takes_and_fails_only_as_protobuf_does(tail):
    try:
        asyncio.run(check_counts(LONG + tail, GenerateRequest.DESCRIPTOR))
    except DecodeError:
        with pytest.raises(DecodeError):
            GenerateRequest.FromString(LONG + tail)

"""`baton.v1.Text` through `baton-client`, on a real gateway."""

import json

import grpc
import pytest
from baton_client import AsyncClient, ChatMessage, ChatRequest, ChatTool, Client, Sampling

from cluster_api.proto import generation_pb2 as pb
from tests.support.cluster import wait_for
from tests.support.scripted_router import says, text_of

HELLO = [ChatMessage(role="user", content="Hi")]
CALL = '⟨tools⟩⟨call tool="f"⟩⟨argument key="k" type="string"⟩v⟦argument⟩⟦call⟩⟦tools⟩'


@pytest.fixture
def client(http):
    with Client(gateway=http.text_address, api_key="key") as client:
        yield client


def test_a_turn_and_its_call_go_through_the_models_chat_format_as_over_http(client, http, router):
    router.script = says(f"hmm⟦think⟩⟨response⟩né⟦response⟩{CALL}⟦message⟩∎", step=1)
    tool = ChatTool(name="f", parameters='{"type": "object"}')
    outputs = list(client.chat(ChatRequest(messages=HELLO, tools=[tool])))
    *_, last = outputs
    assert "".join(output.reasoning for output in outputs) == "hmm"
    assert "".join(output.content for output in outputs) == "né"
    ((name, arguments),) = [(call.name, json.loads(call.arguments)) for call in last.tool_calls]
    assert (name, arguments, last.finish_reason) == ("f", {"k": "v"}, "tool_calls")
    assert last.num_prompt_tokens == len(router.requests[0].packed_token_ids) // 4

    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    body = {"model": "k3", "messages": [{"role": "user", "content": "Hi"}], "tools": tools}
    http.post("/v1/chat/completions", json=body).raise_for_status()
    assert text_of(router.requests[0]) == text_of(router.requests[1])

    answer = ChatMessage(role="assistant", reasoning="hmm", tool_calls=last.tool_calls)
    result = ChatMessage(role="tool", content="done", tool_call_id=last.tool_calls[0].id)
    list(client.chat(ChatRequest(messages=[*HELLO, answer, result], tools=[tool])))
    assert text_of(router.requests[2]).startswith(text_of(router.requests[0]) + "hmm")


async def test_the_async_client_gets_the_same_text(http):
    async with AsyncClient(gateway=http.text_address, api_key="key") as client:
        pieces = [output.content async for output in client.chat(ChatRequest(messages=HELLO))]
    assert "".join(pieces) == "hello"


def test_a_client_that_leaves_cancels_its_request(client, router):
    router.script = says("a" * 1000, step=1, pause=0.05)
    outputs = client.chat(ChatRequest(messages=HELLO))
    next(outputs)
    outputs.close()
    wait_for(lambda: router.cancelled, what="the cancellation")


@pytest.mark.parametrize(
    ("key", "fields", "code"),
    [
        ("wrong", {}, "UNAUTHENTICATED"),
        ("key", {"sampling": Sampling(temperature=-1)}, "INVALID_ARGUMENT"),
        ("key", {"sampling": Sampling(logprobs=1)}, "INVALID_ARGUMENT"),
        ("key", {"tools": [ChatTool(name="f", parameters="{")]}, "INVALID_ARGUMENT"),
        ("key", {"route": 9}, "INVALID_ARGUMENT"),
    ],
)
def test_a_refusal_has_its_status(http, key, fields, code):
    with (
        Client(gateway=http.text_address, api_key=key) as client,
        pytest.raises(grpc.RpcError) as raised,
    ):
        list(client.chat(ChatRequest(messages=HELLO, **fields)))
    assert raised.value.code().name == code


@pytest.mark.parametrize(
    ("key", "fields", "said"),
    [
        ("key", {"messages": [{}] * 50_001}, "messages: 50001 entries"),
        ("key", {"messages": [{"tool_calls": [{}] * 25_001}] * 2}, "tool_calls: together"),
        ("key", {"tools": [{}] * 2049}, "tools: 2049 entries"),
        ("key", {"stop": [""] * 1025}, "stop: 1025 entries"),
        ("key", {"sampling": {"stop_token_ids": [1] * 129}}, "stop_token_ids: 129 entries"),
        ("key", {"cache_salt": "a" * (8 << 20)}, "larger than max"),
        ("wrong", {"tools": [{}] * 2049}, "UNAUTHENTICATED"),
    ],
)
def test_the_key_and_the_counts_are_checked_before_a_request_is_converted(http, key, fields, said):
    with (
        Client(gateway=http.text_address, api_key=key) as client,
        pytest.raises(grpc.RpcError, match=said),
    ):
        list(client.chat(ChatRequest(**fields)))


def test_a_failure_in_mid_answer_is_an_error_not_an_end(client, router):
    router.script = says("abc", step=1, error=pb.Error(code=pb.Error.INTERNAL, message="lost"))
    with pytest.raises(grpc.RpcError, match="lost"):
        list(client.chat(ChatRequest(messages=HELLO)))

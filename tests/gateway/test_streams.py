"""Heartbeats, failures and clients that leave, over a scripted router."""

import asyncio
import json
import socket

import anthropic
import pytest

from cluster_api.proto.generation_pb2 import FINISH_CANCELLED, Error, Output
from tests.support.agents import answer_with, bodies, call_of, events_of, make_agent
from tests.support.cluster import wait_for
from tests.support.scripted_router import says

PATHS = list(bodies())


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_heartbeats_keep_a_client_through_a_long_prefill(api, router, openai_sdk, anthropic_sdk):
    router.script = says(answer_with(call_of("a")), delay=2.5)
    turn = make_agent(api, openai_sdk, anthropic_sdk, "k3", stream=True).turn()
    assert (turn.text, turn.num_cached_tokens) == ("Reading.", 1)
    assert turn.num_prompt_tokens == len(router.requests[0].packed_token_ids) // 4


@pytest.mark.parametrize("path", PATHS[1:])
def test_heartbeats_are_events_and_go_on_until_the_client_leaves(http, router, path):
    router.script = says("never∎", delay=600)
    with http.stream("POST", path, json=bodies(stream=True)[path]) as response:
        events = events_of(response)
        beats = [next(events) for _ in range(4)]
        assert response.headers["x-baton-decode"] == "d"
    if path == "/v1/responses":
        assert [beat["sequence_number"] for beat in beats] == [0, 1, 2, 3]
    wait_for(lambda: router.cancelled == [router.requests[0].request_id])


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", PATHS)
def test_the_routers_refusal_is_a_429_with_retry_after(http, router, path, stream):
    router.script = says(
        "", error=Error(code=Error.OVERLOADED, message="full", retry_after_seconds=2.2)
    )
    response = http.post(path, json=bodies(stream=stream)[path])
    assert (response.status_code, response.headers["retry-after"]) == (429, "3")
    assert (
        response.json()["error"] | {"type": "rate_limit_error", "message": "full"}
        == (response.json()["error"])
    )


@pytest.mark.parametrize("path", PATHS)
def test_a_broken_stream_ends_with_the_protocols_error(http, router, path):
    router.script = says("some", pause=0.3, error=Error(code=Error.UNAVAILABLE, message="lost"))
    with http.stream("POST", path, json=bodies(stream=True)[path]) as response:
        if response.status_code == 503:  # on a slow machine the failure overtakes the tokens
            events = [json.loads(response.read())]
        else:
            events = list(events_of(response))
    assert events[-1].get("response", events[-1])["error"]["message"] == "lost"
    assert not {"message_stop", "response.completed"} & {event.get("type") for event in events}


def test_a_request_that_the_cluster_cancels_does_not_end_normally(router, anthropic_sdk):
    async def cancels(request):
        await asyncio.sleep(0)
        yield Output(token_ids=[97], finish=FINISH_CANCELLED)

    router.script = cancels
    with pytest.raises(anthropic.APIStatusError, match="cancelled the request"):
        anthropic_sdk.messages.create(**bodies()["/v1/messages"])


def test_a_client_that_stops_reading_is_dropped_and_stalls_nobody(http, router):
    async def floods(request):
        while True:  # logprobs make each token 2 KB, so that the socket's buffers soon fill
            row = {"token_ids": range(97, 118), "values": [-1.0] * 21, "rank": 1}
            yield Output(token_ids=[97] * 50, logprobs=[row] * 50)
            await asyncio.sleep(0.05)

    router.script = floods
    body = json.dumps(bodies(stream=True, logprobs=True, top_logprobs=20)[PATHS[1]])
    with socket.socket() as idle:
        idle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        idle.connect((http.base_url.host, http.base_url.port))
        head = "authorization: Bearer key\r\ncontent-type: application/json\r\nhost: x"
        head += f"\r\ncontent-length: {len(body)}"
        idle.sendall(f"POST {PATHS[1]} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        wait_for(lambda: router.requests)
        router.script = says("fine∎")

        def others_go_on_until_it_is_dropped():
            assert (
                http.post(PATHS[0], json=bodies()[PATHS[0]]).json()["choices"][0]["text"] == "fine"
            )
            return router.requests[0].request_id in router.cancelled

        wait_for(others_go_on_until_it_is_dropped, 120)

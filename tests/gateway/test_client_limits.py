"""What one client can hold of a real gateway, and how it stops. Its router is scripted."""

import json
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest

from cluster_api.file_limit import raise_file_limit
from cluster_api.proto.text_pb2 import ChatRequest
from cluster_api.proto.text_pb2_grpc import TextStub
from tests.support import greedy_clients as greedy
from tests.support.cluster import HOST, free_port, wait_for
from tests.support.scripted_router import ScriptedRouter, gateway_over, says

pytestmark = pytest.mark.engine
CONTEXT, MAX_CONNECTIONS = 4096, 512
SETTINGS = [
    "gateway.header_seconds=2",
    "gateway.drain_seconds=2",
    f"gateway.limits.connections={MAX_CONNECTIONS}",
    f"gateway.limits.all_bodies_bytes={256 << 20}",
]
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    arguments = [*(f"--set={each}" for each in SETTINGS), "--", f"--max-model-len={CONTEXT}"]
    text_port = free_port()
    arguments.insert(0, f"--set=gateway.grpc_port={text_port}")
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    with (
        ScriptedRouter() as router,
        gateway_over(router, tmp_path_factory.mktemp("limits"), *arguments) as http,
    ):
        raise_file_limit()
        http.router, http.port, http.text_port = router, http.base_url.port, text_port
        yield http


def is_served(http):
    return greedy.post(http.port, {"prompt": "a"}).status_code == 200


def test_the_file_limit_is_raised(own):
    assert resource.prlimit(own.child.process.pid, resource.RLIMIT_NOFILE)[0] > 1024


def test_idle_connections_are_capped_and_dropped_and_lock_nobody_out(own):
    with greedy.idle_connections(own.port, 2000) as idle:
        assert httpx.get(f"{own.base_url}/health", trust_env=False).is_success
        assert sum(not greedy.has_news(each) for each in idle) <= MAX_CONNECTIONS
        assert is_served(own)
        wait_for(lambda: all(map(greedy.has_news, idle)))


def test_uploads_share_a_budget_and_small_requests_go_on(own):
    with greedy.unfinished_uploads(own.port, 12) as uploads:
        wait_for(lambda: sum(map(greedy.has_news, uploads)) == 10)
        assert is_served(own)
        for refused in filter(greedy.has_news, uploads):
            assert refused.recv(1000).startswith(b"HTTP/1.1 429")


@pytest.mark.parametrize("num_messages", [1, 10_000])
def test_a_huge_chat_is_refused_without_being_tokenised(own, num_messages):
    error = greedy.huge_chat(own.port, num_messages).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert int(error["message"].split("at least ")[1].split()[0]) < 40_000


def test_a_huge_text_is_refused_wherever_it_stands(own):
    text = "word " * 1_000_000
    tool = {"type": "function", "function": {"name": "f", "description": text}}
    for path, body in [
        ("/v1/completions", {"prompt": text, "truncate_prompt_tokens": 5}),
        ("/tokenize", {"prompt": text}),
        ("/v1/chat/completions", {"messages": HELLO, "tools": [tool]}),
        ("/v1/responses", {"input": text}),
        ("/v1/messages", {"messages": HELLO, "system": text, "max_tokens": 1, "model": "k3-mini"}),
    ]:
        assert "which leaves no room" in own.post(path, json=body).text, path


def test_a_large_body_whose_text_fits_is_served(own):
    body = {"messages": HELLO, "padding": "x" * 2_000_000}
    assert own.post("/v1/chat/completions", json=body).status_code == 200


def test_a_prompt_that_fills_the_context_is_an_overflow(own):
    num_own = own.post("/tokenize", json={"messages": HELLO}).json()["count"]
    for num_free, code in [(0, "context_length_exceeded"), (1, None)]:
        chat = [{"role": "user", "content": "hello" + "a" * (CONTEXT - num_own - num_free)}]
        for path, body in [
            ("/v1/chat/completions", {"messages": chat}),
            ("/v1/completions", {"prompt": [65] * (CONTEXT - num_free), "max_tokens": None}),
        ]:
            assert own.post(path, json=body).json().get("error", {}).get("code") == code


def test_sigterm_lets_streams_finish_and_then_ends_them_with_their_error(own):
    """The last test, since it stops the gateway."""
    own.router.script, own.router.requests = says("a" * 4000, step=1, pause=0.05), []
    asked = [
        ("/v1/completions", {"prompt": "a", "max_tokens": 20}),
        ("/v1/chat/completions", {"messages": HELLO}),
        ("/v1/responses", {"input": "a"}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 3000, "model": "k3-mini"}),
    ]
    channel = grpc.insecure_channel(f"{HOST}:{own.text_port}")
    with channel, ThreadPoolExecutor(6) as threads:
        text = threads.submit(list, TextStub(channel).Chat(ChatRequest(messages=HELLO)))
        streams = [threads.submit(own.post, p, json={**b, "stream": True}) for p, b in asked]
        whole = threads.submit(own.post, "/v1/chat/completions", json={"messages": HELLO})
        wait_for(lambda: len(own.router.requests) == 6)
        own.child.signal(signal.SIGTERM)
        assert "stopping" in text.exception().details()
    short, chat, responses, messages = (
        [line[6:] for line in stream.result().text.splitlines() if line.startswith("data: ")]
        for stream in streams
    )
    assert json.loads(short[-2])["choices"][0]["finish_reason"] == "length"
    assert "stopping" in json.loads(chat[-2])["error"]["message"] and chat[-1] == "[DONE]"
    assert json.loads(responses[-1])["type"] == "response.failed"
    assert json.loads(messages[-1])["error"]["type"] == "overloaded_error"
    assert whole.result().status_code == 503 and whole.result().headers["retry-after"]
    assert own.child.process.wait(30) == 0
    assert "CancelledError" not in own.child.log.read_text()

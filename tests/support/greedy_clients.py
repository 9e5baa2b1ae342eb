"""Clients that ask for too much. Each takes a port on loopback, and returns what it was told."""

import json
import select
import socket
from contextlib import ExitStack, contextmanager, suppress

import grpc
import httpx

from cluster_api.message_counts import MAX_VALUES
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.router_pb2_grpc import RouterStub
from tests.support.cluster import HOST

HUGE_BYTES = 60_000_000


def post(port, body, path="/v1/completions", timeout=120):
    return httpx.post(f"http://{HOST}:{port}{path}", json=body, timeout=timeout, trust_env=False)


def head_of(num_bytes, path="/v1/completions"):
    fields = f"host: here\r\ncontent-type: application/json\r\ncontent-length: {num_bytes}"
    return f"POST {path} HTTP/1.1\r\n{fields}\r\n\r\n".encode()


def has_news(connection):
    """Whether the server has answered or hung up."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


@contextmanager
def idle_connections(port, count):
    """Every other one sends half a header."""
    with ExitStack() as stack:
        opened = []
        for index in range(count):
            opened.append(stack.enter_context(socket.create_connection((HOST, port), 30)))
            with suppress(ConnectionError):
                opened[-1].sendall(head_of(2)[: 40 * (index % 2)])
        yield opened


@contextmanager
def unfinished_uploads(port, count, num_bytes=HUGE_BYTES):
    with ExitStack() as stack:
        opened, data = [], head_of(num_bytes + 1) + b" " * num_bytes
        for _ in range(count):  # each in its turn, or the last would be late with its headers
            opened.append(stack.enter_context(socket.create_connection((HOST, port))))
            opened[-1].sendall(data)
        yield opened


def huge_chat(port, num_messages=1):
    text = "many words here " * (HUGE_BYTES // 16 // num_messages)
    messages = [{"role": "user", "content": f"{index} {text}"} for index in range(num_messages)]
    return post(port, {"messages": messages}, "/v1/chat/completions")


@contextmanager
def costly_grammars(port, count):
    """They are abandoned at the end of the block."""
    with ExitStack() as stack:
        for index in range(count):
            values = {"enum": [f"value-{index}-{i}" for i in range(20_000)]}
            schema = {"type": "object", "properties": {"a": values}}
            body = json.dumps({"prompt": "a", "structured_outputs": {"json": schema}}).encode()
            connection = stack.enter_context(socket.create_connection((HOST, port)))
            connection.sendall(head_of(len(body)) + body)
        yield


def generate(port, **fields):
    """The status of the call up to its first token, and its message."""
    with grpc.insecure_channel(f"{HOST}:{port}") as channel:
        try:
            outputs = RouterStub(channel).Generate(pb.GenerateRequest(**fields), timeout=60)
            next(output for output in outputs if output.token_ids)
        except grpc.RpcError as error:
            return error.code().name, error.details()
    return "OK", ""


def many_checkpoints(port):
    return generate(port, token_ids=[65] * 8, checkpoints=range(3_000_000))


def huge_prompt(port):
    return generate(port, token_ids=[65] * 10_000_000)


def longest_parsed_prompt(port):
    return generate(port, token_ids=[65] * (MAX_VALUES - 1))


def many_biases(port):
    return generate(port, token_ids=[65], sampling={"logit_bias": dict.fromkeys(range(10**6), 1)})

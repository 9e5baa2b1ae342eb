"""`baton.v1.Text`. Each call becomes a chat completion, so keys, limits and usage are HTTP's."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any

import grpc
import orjson
from starlette.types import ASGIApp

from cluster_api.access import Access
from cluster_api.channels import open_server
from cluster_api.config import Config
from cluster_api.config.gateway import Limits
from cluster_api.proto import text_pb2 as pb
from cluster_api.proto.generation_pb2 import Route
from cluster_api.proto.text_pb2_grpc import TextServicer, add_TextServicer_to_server
from cluster_api.sampling import MAX_COUNTS, check_count
from gateway.frontend import ApiPath
from gateway.local_call import post_locally

Drain = Callable[[], Awaitable[None]]

# Twice the text of a million tokens. gRPC parses a message in one piece, on the event loop.
_MAX_MESSAGE_BYTES = 8 << 20
_MAX_STOPS = 1024
_PASSED_HEADERS = "authorization", "x-api-key", "x-request-id", "traceparent"
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    413: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


@asynccontextmanager
async def serving_text(config: Config, app: ASGIApp, access: Access) -> AsyncIterator[Drain]:
    """Yields a way to refuse new calls, and wait for the running ones.

    `access` is the application's own, so that a stranger's message is refused before it is read.
    """
    if config.gateway.grpc_port is None:
        yield partial(asyncio.sleep, 0)
        return
    limits = config.gateway.limits
    options = {
        "grpc.max_receive_message_length": min(limits.body_bytes, _MAX_MESSAGE_BYTES),
        "grpc.so_reuseport": int(config.gateway.processes > 1),
    }
    server = open_server(config, config.gateway.grpc_port, access, options)
    add_TextServicer_to_server(TextService(app, config.model_name, limits), server)
    await server.start()
    try:
        yield partial(server.stop, config.gateway.drain_seconds + 1)
    finally:
        await server.stop(None)


class TextService(TextServicer):
    """Keeps nothing between calls, and runs on the gateway's event loop."""

    def __init__(self, app: ASGIApp, model_name: str, limits: Limits) -> None:
        self._app, self._model_name, self._limits = app, model_name, limits

    async def Chat(self, request: pb.ChatRequest, context: Any) -> AsyncIterator[pb.ChatOutput]:
        given = dict(context.invocation_metadata())
        headers = {name: given[name] for name in _PASSED_HEADERS if name in given}
        try:
            headers["x-baton-route"] = Route.Name(request.route).removeprefix("ROUTE_")
            body = await asyncio.to_thread(self._encode, request)
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        status, last = 200, pb.ChatOutput()
        async with aclosing(post_locally(self._app, ApiPath.CHAT, headers, body)) as messages:
            async for message in messages:
                status = message.get("status", status)
                for event in _events(message.get("body", b"")):
                    if failure := event.get("error"):
                        code = _CODES.get(status, grpc.StatusCode.INTERNAL)
                        await context.abort(code, failure["message"])
                    if output := _add_event(event, last):
                        yield output
        if not last.finish_reason:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the answer was cut short")
        yield last

    def _encode(self, request: pb.ChatRequest) -> bytes:
        """Raises ValueError. An entry of two bytes becomes hundreds, so counts come first."""
        check_count("messages", request.messages, self._limits.messages)
        check_count("tools", request.tools, self._limits.tools)
        check_count("stop", request.stop, _MAX_STOPS)
        for name in ("logit_bias", "stop_token_ids"):
            check_count(name, getattr(request.sampling, name), MAX_COUNTS[name])
        if sum(len(each.tool_calls) for each in request.messages) > self._limits.messages:
            raise ValueError(f"tool_calls: together they are over {self._limits.messages}")
        return orjson.dumps(chat_body(request) | {"model": self._model_name})


def chat_body(request: pb.ChatRequest) -> dict[str, Any]:
    """Raises ValueError for what a chat completion cannot say."""
    body: dict[str, Any] = {field.name: value for field, value in request.sampling.ListFields()}
    if refused := body.keys() & {"logprobs", "prompt_logprobs"}:
        raise ValueError(f"sampling.{min(refused)} is not offered with text")
    if "json_schema" in body:
        schema = {"name": "answer", "schema": _read_json(body.pop("json_schema"), "json_schema")}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if "regex" in body:
        body["structured_outputs"] = {"regex": body.pop("regex")}
    optional = {
        "logit_bias": {str(token): bias for token, bias in body.pop("logit_bias", {}).items()},
        "stop_token_ids": list(body.pop("stop_token_ids", ())),
        "stop": list(request.stop),
        "cache_salt": request.cache_salt,
        "tools": [_tool(tool) for tool in request.tools],
    }
    if request.HasField("thinking"):
        body["chat_template_kwargs"] = {"thinking": request.thinking}
    body |= {name: value for name, value in optional.items() if value}
    messages = [_message(message) for message in request.messages]
    return body | {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}


def _tool(tool: pb.ChatTool) -> dict[str, Any]:
    function: dict[str, Any] = {field.name: value for field, value in tool.ListFields()}
    if tool.parameters:
        function["parameters"] = _read_json(tool.parameters, f"the parameters of {tool.name!r}")
    return {"type": "function", "function": function}


def _message(message: pb.ChatMessage) -> dict[str, Any]:
    fields: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in message.tool_calls
        ]
    return {"content": "", **fields}


def _read_json(text: str, name: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise ValueError(f"{name}: not JSON ({error})") from None


def _events(body: bytes) -> list[dict[str, Any]]:
    """The gateway sends whole events, or one JSON error."""
    lines = (line.removeprefix(b"data: ") for line in body.splitlines())
    return [orjson.loads(line) for line in lines if line.startswith(b"{")]


def _add_event(event: dict[str, Any], last: pb.ChatOutput) -> pb.ChatOutput | None:
    """Gathers calls, the finish and the usage in `last`. Returns any new text."""
    if usage := event.get("usage"):
        last.num_prompt_tokens = usage["prompt_tokens"]
        last.num_output_tokens = usage["completion_tokens"]
        last.num_cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    if not event.get("choices"):
        return None
    (choice,) = event["choices"]
    last.finish_reason, delta = choice.get("finish_reason") or "", choice["delta"]
    for piece in delta.get("tool_calls") or ():
        if piece["index"] == len(last.tool_calls):
            last.tool_calls.add(id=piece.get("id"))
        call, function = last.tool_calls[piece["index"]], piece.get("function") or {}
        call.name += function.get("name") or ""
        call.arguments += function.get("arguments") or ""
    output = pb.ChatOutput(content=delta.get("content"), reasoning=delta.get("reasoning"))
    return output if output.ListFields() else None

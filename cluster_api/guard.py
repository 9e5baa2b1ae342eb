"""The key check in front of every gRPC method. A method that is not named here is an admin's."""

import math
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from cluster_api.access import Access, Caller, read_key
from cluster_api.logs import log_request
from cluster_api.message_counts import MAX_VALUES, check_counts
from cluster_api.proto.generation_pb2 import FINISH_ERROR, GenerateRequest, Output
from cluster_api.proto.router_pb2 import CancelRequest, GetClusterRequest
from cluster_api.proto.text_pb2 import ChatRequest

_OPEN = ("/grpc.health.", "/grpc.reflection.")
_FOR_COMPONENTS = ("/baton.v1.Worker/", "/baton.v1.Router/Relay", "/baton.v1.Router/Greet")
_GENERATE, _CHAT = "/baton.v1.Router/Generate", "/baton.v1.Text/Chat"
_UNARY = {
    "/baton.v1.Router/Cancel": CancelRequest,
    "/baton.v1.Router/GetCluster": GetClusterRequest,
}
# A router's port also takes a gateway's images, which are far larger.
MAX_TENANT_MESSAGE_BYTES = 16 << 20


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access, longest_context: Callable[[], int]) -> None:
        self._access, self._longest_context = access, longest_context

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], details: Any
    ) -> Any:
        handler, method = await continuation(details), details.method
        if handler is None or method.startswith(_OPEN):
            return handler
        metadata = dict(details.invocation_metadata or ())
        key = read_key(metadata.get("authorization"), metadata.get("x-api-key"))
        if method.startswith(_FOR_COMPONENTS):
            if self._access.is_component(key):
                return handler
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, "the cluster secret does not match")
        caller = self._access.identify(key)
        if caller is None:
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, "send `authorization: Bearer KEY`")
        if method == _GENERATE:
            generate = self._generate(handler, caller)
            return handler._replace(unary_stream=generate, request_deserializer=None)
        if method in _UNARY:
            unary = _unary(handler, caller, _UNARY[method])
            return handler._replace(unary_unary=unary, request_deserializer=None)
        if method == _CHAT:
            return handler._replace(unary_stream=_chat(handler), request_deserializer=None)
        if caller.is_admin:
            return handler
        return _refusal(grpc.StatusCode.PERMISSION_DENIED, "this call needs the admin key")

    def _generate(self, handler: Any, caller: Caller) -> Any:
        async def guarded(data: bytes, context: Any) -> AsyncIterator[Output]:
            max_values = MAX_VALUES
            if len(data) > MAX_VALUES:  # a longer context than K3's may need more
                max_values = max(MAX_VALUES, 2 * self._longest_context())
            request: GenerateRequest = await _parse(GenerateRequest, data, context, max_values)
            if request.tenant:
                message = "tenant: only a gateway may set this"
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, message)
            if wait := self._access.take_turn(caller, time.monotonic()):
                context.set_trailing_metadata((("retry-after", str(math.ceil(wait))),))
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "over the rate limit")
            caller.stamp(request, request.priority)
            given_id = request.request_id or secrets.token_hex(8)
            request.request_id = _scoped(caller, given_id)
            usage = self._access.open_usage(caller)
            num_tokens = len(request.token_ids) or len(request.packed_token_ids) // 4
            prompt = usage.open_prompt(given_id, num_tokens)
            try:
                async with aclosing(handler.unary_stream(request, context)) as outputs:
                    async for output in outputs:
                        prompt.observe(output)
                        output.request_id = given_id
                        yield output
            except grpc.aio.AbortError:
                prompt.observe(Output(finish=FINISH_ERROR))
                raise
            finally:
                counts = usage.settle(caller.tenant)
                log_request("answered", given_id, route="grpc", tenant=caller.tenant, **counts)

        return guarded


def _unary(handler: Any, caller: Caller, kind: type[Message]) -> Any:
    async def guarded(data: bytes, context: Any) -> Any:
        request = await _parse(kind, data, context)
        if isinstance(request, CancelRequest):
            request.request_id = _scoped(caller, request.request_id)
        return await handler.unary_unary(request, context)

    return guarded


def _chat(handler: Any) -> Any:
    async def guarded(data: bytes, context: Any) -> AsyncIterator[Any]:
        request = await _parse(ChatRequest, data, context)
        async with aclosing(handler.unary_stream(request, context)) as outputs:
            async for output in outputs:
                yield output

    return guarded


async def _parse(
    kind: type[Message], data: bytes, context: Any, max_values: int = MAX_VALUES
) -> Any:
    problem = f"the message is over {MAX_TENANT_MESSAGE_BYTES >> 20} MiB"
    if len(data) <= MAX_TENANT_MESSAGE_BYTES:
        try:
            await check_counts(data, kind.DESCRIPTOR, max_values)
            return kind.FromString(data)
        except DecodeError as error:
            problem = str(error)
    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)


def _scoped(caller: Caller, request_id: str) -> str:
    """Each tenant has ids of its own, so none can cancel or collide with another's request."""
    return f"{caller.tenant}/{request_id}" if caller.tenant else request_id


def _refusal(code: grpc.StatusCode, message: str) -> Any:
    async def refuse(requests: Any, context: Any) -> None:
        await context.abort(code, message)

    return grpc.stream_stream_rpc_method_handler(refuse)

"""Reading a request's JSON within limits."""

import asyncio
import re
from typing import Any

import orjson
from starlette.requests import ClientDisconnect, Request

from cluster_api.config.gateway import GatewayConfig, Limits
from gateway.errors import ApiError
from gateway.open_requests import OpenRequest, OpenRequests

Body = dict[str, Any]

# An escaped backslash, a surrogate pair, or (in the group) half of one.
_SURROGATES = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)
_CONTAINERS = frozenset((dict, list))


async def read_body(
    request: Request, config: GatewayConfig, requests: OpenRequests, held: OpenRequest
) -> bytearray:
    headers, limit = request.headers, config.limits.body_bytes
    # A web page can post other types to loopback without the browser asking first.
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "send the body with `content-type: application/json`")
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "content-encoding: send the body uncompressed")
    too_large = f"the body is too large: the limit is {limit} bytes (gateway.limits.body_bytes)"
    if int(headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large)
    data, loop = bytearray(), asyncio.get_running_loop()
    failure = None

    def give_way() -> None:
        nonlocal failure
        problem = "too many large bodies are here at once (gateway.limits.all_bodies_bytes)"
        failure = ApiError(429, problem, retry_after_seconds=1)
        data.clear()
        if not stall.expired():
            stall.reschedule(0)

    try:
        async with asyncio.timeout(config.stall_seconds) as stall:
            with requests.uploading(held, give_way):
                async for chunk in request.stream():
                    if len(data) + len(chunk) > limit:
                        raise ApiError(413, too_large)
                    data += chunk
                    requests.add(held, len(chunk))
                    if failure:
                        raise failure
                    stall.reschedule(loop.time() + config.stall_seconds)
    except (TimeoutError, ClientDisconnect):
        data.clear()  # the error's traceback would keep it until a collection
        raise failure or ApiError(408, "the body stopped arriving") from None
    except ApiError:
        data.clear()
        raise
    return data


def parse_body(data: bytes | bytearray, limits: Limits) -> Body:
    most, num_openers = limits.json_values, data.count(b"[") + data.count(b"{")
    if len(data) > most and num_openers + data.count(b",") > most:
        raise ApiError(413, f"the body has over {most} JSON values (gateway.limits.json_values)")
    too_deep = f"the JSON's nesting is deeper than {limits.nesting} (gateway.limits.nesting)"
    try:
        body = _load(data)
    except orjson.JSONDecodeError as error:
        is_deep = "depth" in error.msg or "recursion" in error.msg
        raise ApiError(
            400, too_deep if is_deep else f"the body is not valid JSON: {error}"
        ) from None
    if num_openers > limits.nesting and _is_deeper(body, limits.nesting):
        raise ApiError(400, too_deep)
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object")
    return body


def _is_deeper(value: Any, depth: int) -> bool:
    level = [value] if type(value) in _CONTAINERS else []
    while level and depth:
        depth -= 1
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in _CONTAINERS
        ]
    return bool(level)


def _load(data: bytes | bytearray) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    # JavaScript clients cut tool output in the middle of an emoji, and then send it every turn.
    return orjson.loads(_SURROGATES.sub(lambda m: rb"\ufffd" if m[1] else m[0], data))

"""Reading a request's JSON within limits."""

import asyncio
import re
from typing import Any

import orjson
from starlette.requests import ClientDisconnect, Request

from cluster_api.config.gateway import GatewayConfig, Limits
from gateway.errors import ApiError

Body = dict[str, Any]

# An escaped backslash, a surrogate pair, or (in the group) half of one.
_SURROGATES = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)
_CONTAINERS = frozenset((dict, list))


async def read_body(request: Request, config: GatewayConfig) -> bytes:
    headers, limit = request.headers, config.limits.body_bytes
    # A web page can post other types to loopback without the browser asking first.
    if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "send the body with `content-type: application/json`")
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "content-encoding: send the body uncompressed")
    too_large = f"the body is too large: the limit is {limit} bytes (gateway.limits.body_bytes)"
    if int(headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large)
    chunks, size, loop = [], 0, asyncio.get_running_loop()
    try:
        async with asyncio.timeout(config.stall_seconds) as stall:
            async for chunk in request.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > limit:
                    raise ApiError(413, too_large)
                stall.reschedule(loop.time() + config.stall_seconds)
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, "the body stopped arriving") from None
    return b"".join(chunks)


def parse_body(data: bytes, limits: Limits) -> Body:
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


def _load(data: bytes) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "surrogate" not in error.msg:
            raise
    # JavaScript clients cut tool output in the middle of an emoji, and then send it every turn.
    return orjson.loads(_SURROGATES.sub(lambda m: rb"\ufffd" if m[1] else m[0], data))

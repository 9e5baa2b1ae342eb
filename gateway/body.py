"""Reading a request's JSON within limits."""

import asyncio
from typing import Any

from starlette.requests import ClientDisconnect, Request

from cluster_api.config.gateway import GatewayConfig, Limits
from gateway.errors import ApiError
from gateway.open_requests import OpenRequest, OpenRequests
from gateway.sliced_json import TooDeep, count_bytes, load_json

Body = dict[str, Any]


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
    most = limits.json_values
    if len(data) > most and count_bytes(data, b"[{,") > most:
        raise ApiError(413, f"the body has over {most} JSON values (gateway.limits.json_values)")
    try:
        body = load_json(data, limits.nesting)
    except TooDeep:
        problem = f"the JSON's nesting is deeper than {limits.nesting} (gateway.limits.nesting)"
        raise ApiError(400, problem) from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object")
    return body

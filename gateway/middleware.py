"""The route header on the way in; placement headers and the cluster's status on the way out."""

import math
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster_api.proto import generation_pb2 as pb
from gateway.context import CURRENT, RequestContext

_ROUTES = {"auto": pb.ROUTE_AUTO, "disaggregated": pb.ROUTE_DISAGGREGATED, "local": pb.ROUTE_LOCAL}
_STATUSES = {
    pb.Error.INTERNAL: 500,
    pb.Error.INVALID: 400,
    pb.Error.UNAVAILABLE: 503,
    pb.Error.OVERLOADED: 429,
    pb.Error.DEADLINE: 504,
}


def error_response(
    status: int, message: str, headers: dict[str, str] | None = None
) -> JSONResponse:
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": message, "type": kind, "param": None, "code": status}
    return JSONResponse({"error": error}, status, headers)


class PlacementMiddleware:
    """Holds a response's head until its first bytes, by when the placement is known."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        route = _ROUTES.get(Headers(scope=scope).get("x-baton-route", "auto").strip().lower())
        if route is None:
            message = f"x-baton-route must be one of {', '.join(_ROUTES)}"
            await error_response(400, message)(scope, receive, send)
            return
        context = RequestContext(route)
        CURRENT.set(context)
        head: Message | None = None
        is_replaced = False

        async def send_later(message: Message) -> None:
            nonlocal head, is_replaced
            if message["type"] == "http.response.start":
                head = message
                return
            if head is not None and (error := context.error) is not None:
                retry = {"retry-after": str(math.ceil(error.retry_after_seconds))}
                headers = retry if error.retry_after_seconds else None
                head, is_replaced = None, True
                await error_response(_STATUSES[error.code], error.message, headers)(
                    scope, receive, send
                )
            if head is not None:
                if placement := context.placement:
                    outgoing = MutableHeaders(scope=head)
                    outgoing["x-baton-prefill"] = quote(placement.prefill_worker)
                    outgoing["x-baton-decode"] = quote(placement.decode_worker)
                    predicted = str(placement.num_predicted_cached_tokens)
                    outgoing["x-baton-predicted-cached-tokens"] = predicted
                    if reuse := context.reuse:
                        outgoing["x-baton-moved-bytes"] = str(reuse.moved_bytes)
                        outgoing["x-baton-miss-reason"] = reuse.miss_reason
                await send(head)
                head = None
            if not is_replaced:
                await send(message)

        await self._app(scope, receive, send_later)

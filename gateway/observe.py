"""Gives each HTTP request its id, its span, its count and its log line."""

import re
import secrets
import time
from collections.abc import Collection

from prometheus_client import Counter
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster_api.logs import log_request
from cluster_api.tracing import TRACEPARENT, Span

RESPONSES = Counter("baton_gateway_responses", "Responses to POST requests", ["route", "status"])

_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
# vLLM reads the first into its own ids, and would warn that it does not trace the others.
_TAKEN_HEADERS = (b"x-request-id", b"traceparent", b"tracestate")
_CLIENT_LEFT = 499


class ObserveMiddleware:
    """Outermost, so that it also sees refusals. Probes and polls are GETs, and get only an id."""

    def __init__(self, app: ASGIApp, routes: Collection[str]) -> None:
        """Any path outside `routes` is counted as "other", which bounds the label."""
        self._app, self._routes = app, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = Headers(scope=scope)
        request_id, parent = given.get("x-request-id", ""), given.get("traceparent", "")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(8)
        kept = [header for header in scope["headers"] if header[0] not in _TAKEN_HEADERS]
        scope["headers"] = [*kept, (b"x-request-id", request_id.encode())]
        status = _CLIENT_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        if scope["method"] != "POST":
            await self._app(scope, receive, send_with_id)
            return
        route = scope["path"] if scope["path"] in self._routes else "other"
        span, started_at = Span(f"POST {route}", parent), time.monotonic()
        TRACEPARENT.set(span.traceparent)
        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            status = 500
            raise
        finally:
            RESPONSES.labels(route, status).inc()
            conventions = {"http.request.method": "POST", "http.route": route}
            span.end(
                {"request_id": request_id, "http.response.status_code": status, **conventions},
                f"answered {status}" if status >= 500 else "",
            )
            log_request(
                "answered",
                request_id,
                trace_id=span.trace_id,
                route=route,
                status=status,
                seconds=time.monotonic() - started_at,
            )

"""Gives each HTTP request its id, its span, its counts and its log line."""

import re
import secrets
import time
from collections.abc import Collection
from typing import Any

from prometheus_client import Counter
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster_api.logs import log_request
from cluster_api.tracing import TRACEPARENT, Span
from gateway.context import RequestContext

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
        state = scope.setdefault("state", {})  # the routes leave the caller and the context here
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
            caller, context = state.get("caller"), state.get("context")
            log_request(
                "answered",
                request_id,
                trace_id=span.trace_id,
                route=route,
                status=status,
                tenant=caller and caller.tenant,
                **(context.usage.settle(context.caller.tenant) if context else {}),
                seconds=time.monotonic() - started_at,
                **(_explain(context, started_at) if context else {}),
            )


def _explain(context: RequestContext, started_at: float) -> dict[str, Any]:
    """Where its time went, where it ran, and why there."""
    facts: dict[str, Any] = {}
    if context.submitted_at is not None:
        facts["prepare_seconds"] = context.submitted_at - started_at
    if timing := context.timing:
        facts["queue_seconds"] = timing.queue_seconds
        facts["remote_prefill_seconds"] = timing.prefill_seconds
        facts["transfer_seconds"] = timing.transfer_seconds
    if context.first_token_at is not None:
        facts["first_token_seconds"] = context.first_token_at - started_at
        facts["decode_seconds"] = time.monotonic() - context.first_token_at
    if reuse := context.reuse:
        facts |= {"moved_bytes": reuse.moved_bytes, "miss_reason": reuse.miss_reason}
    if placement := context.placement:
        facts |= {
            "failovers": context.num_moves,
            "prefill_worker": placement.prefill_worker,
            "decode_worker": placement.decode_worker,
            "predicted_cached_tokens": placement.num_predicted_cached_tokens,
            "reason": placement.reason,
        }
    if context.failure:
        facts["error_status"] = context.failure.status  # a stream's head may have said 200
    return facts

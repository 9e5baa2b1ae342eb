"""The routes. None of vLLM's own are mounted: many of them reach into an engine."""

import asyncio
import gc
import time
from concurrent.futures import Executor, ThreadPoolExecutor
from contextvars import copy_context

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from cluster_api.config import Config
from cluster_api.config.gateway import GatewayConfig
from cluster_api.proto import generation_pb2 as pb
from gateway.apis.models import find_listed
from gateway.apis.responses import NOT_STORED
from gateway.auth import ANY_KEY, guard_app, identify, visible_metrics
from gateway.body import parse_body, read_body
from gateway.cluster_routes import cluster_routes
from gateway.connections import connection_limit
from gateway.context import RequestContext
from gateway.errors import ApiError, invalid
from gateway.exchange import Exchange
from gateway.frontend import ApiCall, ApiPath, Frontend
from gateway.open_requests import OpenRequest, OpenRequests
from gateway.relay import Relay
from gateway.sessions import read_session_id

_ROUTES = {"auto": pb.ROUTE_AUTO, "disaggregated": pb.ROUTE_DISAGGREGATED, "local": pb.ROUTE_LOCAL}
_THREADED_PARSE_BYTES = 32 << 10
_HUGE_BODY_BYTES = 8 << 20


def build_app(config: Config, frontend: Frontend, relay: Relay) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    guard_app(app, config)
    limits = config.gateway.limits
    requests = OpenRequests(
        max_requests=connection_limit(limits) * 15 // 16,  # the rest are for probes and refusals
        budget_bytes=max(limits.all_bodies_bytes, 2 * limits.body_bytes),
    )
    # One at a time, so that the event loop shares the GIL with one parser at most.
    huge_parser = ThreadPoolExecutor(1, "baton-huge-body")
    for path in ApiPath:
        endpoint = _ApiHandler(path, frontend, config.gateway, requests, huge_parser)
        app.router.routes.append(Route(path.value, endpoint, methods=["POST"]))
    app.include_router(cluster_routes(relay))

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if frontend.is_healthy else 503)

    @app.get("/metrics")
    def metrics(request: Request) -> Response:
        return Response(
            visible_metrics(request, frontend.metrics()), media_type=CONTENT_TYPE_LATEST
        )

    @app.get("/v1/models", dependencies=[ANY_KEY])
    async def models() -> Response:
        return JSONResponse(await frontend.list_models())

    @app.get("/v1/models/{name:path}", dependencies=[ANY_KEY])
    async def model(name: str) -> Response:
        return JSONResponse(find_listed(await frontend.list_models(), name))

    @app.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
    async def stored_response() -> Response:
        raise ApiError(400, NOT_STORED)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        response = ApiError(error.status_code, error.detail).response(request.url.path)
        response.headers.update(error.headers or {})
        return response

    return app


class _ApiHandler:
    """One API's route, as an ASGI application, so that it can hold a request until its end."""

    def __init__(
        self,
        path: ApiPath,
        frontend: Frontend,
        config: GatewayConfig,
        requests: OpenRequests,
        huge_parser: Executor,
    ) -> None:
        self._path, self._frontend, self._config = path, frontend, config
        self._requests, self._huge_parser = requests, huge_parser

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._requests.open() as held:
            request = Request(scope, receive)
            try:
                call = await self._read(request, held)
                await Exchange(call, self._frontend, self._config)(scope, receive, send)
            finally:
                if context := getattr(request.state, "context", None):
                    context.drop_body()
                    if context.failure and held.num_bytes > _HUGE_BODY_BYTES:
                        # vLLM leaves a failed generation in a cycle, and collections are rare.
                        asyncio.get_running_loop().call_soon(gc.collect, 1)

    async def _read(self, request: Request, held: OpenRequest) -> ApiCall:
        caller = await identify(request)
        if wait := request.app.state.access.take_turn(caller, time.monotonic()):
            raise ApiError(429, "this key is over its rate limit", retry_after_seconds=wait)
        route = _ROUTES.get(request.headers.get("x-baton-route", "auto").strip().lower())
        if route is None:
            raise invalid("x-baton-route", f"must be one of {', '.join(_ROUTES)}")
        request_id = request.headers["x-request-id"]  # ObserveMiddleware sets it
        usage = request.app.state.access.open_usage(caller)
        context = request.state.context = RequestContext(caller, route, usage)
        data = await read_body(request, self._config, self._requests, held)
        context.num_body_bytes = len(data)

        def read() -> ApiCall:
            try:
                body = parse_body(data, self._config.limits)
            finally:
                data.clear()
            context.session_id = read_session_id(request.headers, body)
            return self._frontend.read_call(self._path, body, context, request_id)

        if len(data) <= _THREADED_PARSE_BYTES:
            return read()
        threads = self._huge_parser if len(data) > _HUGE_BODY_BYTES else None
        return await asyncio.get_running_loop().run_in_executor(threads, copy_context().run, read)

"""The routes. None of vLLM's own are mounted: many of them reach into an engine."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from cluster_api.config import Config
from cluster_api.config.gateway import GatewayConfig
from cluster_api.proto import generation_pb2 as pb
from gateway.apis.responses import NOT_STORED
from gateway.auth import ANY_KEY, guard_app, identify, visible_metrics
from gateway.body import parse_body, read_body
from gateway.cluster_routes import cluster_routes
from gateway.context import RequestContext
from gateway.errors import ApiError, invalid
from gateway.exchange import Exchange
from gateway.frontend import ApiCall, ApiPath, Frontend
from gateway.relay import Relay

_ROUTES = {"auto": pb.ROUTE_AUTO, "disaggregated": pb.ROUTE_DISAGGREGATED, "local": pb.ROUTE_LOCAL}
_THREADED_BODY_BYTES = 32 << 10


def build_app(config: Config, frontend: Frontend, relay: Relay) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    guard_app(app, config)
    for path in ApiPath:
        app.add_route(path.value, _endpoint(path, frontend, config.gateway), methods=["POST"])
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

    @app.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
    async def stored_response() -> Response:
        raise ApiError(400, NOT_STORED)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        response = ApiError(error.status_code, error.detail).response(request.url.path)
        response.headers.update(error.headers or {})
        return response

    return app


def _endpoint(
    path: ApiPath, frontend: Frontend, config: GatewayConfig
) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        caller = await identify(request)
        if wait := request.app.state.access.take_turn(caller, time.monotonic()):
            raise ApiError(429, "this key is over its rate limit", retry_after_seconds=wait)
        route = _ROUTES.get(request.headers.get("x-baton-route", "auto").strip().lower())
        if route is None:
            raise invalid("x-baton-route", f"must be one of {', '.join(_ROUTES)}")
        request_id = request.headers["x-request-id"]  # ObserveMiddleware sets it
        usage = request.app.state.access.open_usage(caller)
        context = request.state.context = RequestContext(caller, route, usage)
        data = await read_body(request, config)

        def read() -> ApiCall:
            body = parse_body(data, config.limits)
            return frontend.read_call(path, body, context, request_id)

        is_large = len(data) > _THREADED_BODY_BYTES
        return Exchange(await asyncio.to_thread(read) if is_large else read(), frontend, config)

    return endpoint

"""The routes. None of vLLM's own are mounted: many of them reach into an engine."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from vllm.v1.metrics.prometheus import get_prometheus_registry

from cluster_api.config import Config
from cluster_api.proto import generation_pb2 as pb
from gateway.apis.call import Call
from gateway.apis.completions import Chat, Completion, Detokenize, Tokenize
from gateway.apis.messages import CountTokens, Messages
from gateway.apis.responses import NOT_STORED, Responses
from gateway.auth import ANY_KEY, guard_app, identify
from gateway.body import parse_body, read_body
from gateway.cluster_routes import cluster_routes
from gateway.context import RequestContext
from gateway.errors import ApiError, invalid
from gateway.exchange import Exchange
from gateway.frontend import Frontend
from gateway.relay import Relay
from gateway.vllm_errors import from_exception

CALLS: dict[str, type[Call]] = {
    "/v1/completions": Completion,
    "/v1/chat/completions": Chat,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": CountTokens,
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}
_ROUTES = {"auto": pb.ROUTE_AUTO, "disaggregated": pb.ROUTE_DISAGGREGATED, "local": pb.ROUTE_LOCAL}
_THREADED_BODY_BYTES = 32 << 10


def build_app(config: Config, frontend: Frontend, relay: Relay) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    guard_app(app, config)
    for path, kind in CALLS.items():
        app.add_route(path, _endpoint(kind, frontend), methods=["POST"])
    app.include_router(cluster_routes(relay))
    registry = get_prometheus_registry()

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=503 if frontend.engine.errored else 200)

    @app.get("/metrics")
    def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models", dependencies=[ANY_KEY])
    async def models() -> Response:
        listed = await frontend.handlers.openai_serving_models.show_available_models()
        return JSONResponse(listed.model_dump())

    @app.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"])
    async def stored_response() -> Response:
        raise ApiError(400, NOT_STORED)

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        response = ApiError(error.status_code, error.detail).response(request.url.path)
        response.headers.update(error.headers or {})
        return response

    return app


def _endpoint(kind: type[Call], frontend: Frontend) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        caller = await identify(request)
        if wait := request.app.state.access.take_turn(caller, time.monotonic()):
            raise ApiError(429, "this key is over its rate limit", retry_after_seconds=wait)
        route = _ROUTES.get(request.headers.get("x-baton-route", "auto").strip().lower())
        if route is None:
            raise invalid("x-baton-route", f"must be one of {', '.join(_ROUTES)}")
        request_id = request.headers["x-request-id"]  # ObserveMiddleware sets it
        data = await read_body(request, frontend.config)

        def read() -> Call:
            try:
                body = parse_body(data, frontend.config.limits)
                return kind(body, RequestContext(caller, route), frontend, request_id)
            except (AttributeError, LookupError, TypeError, AssertionError) as error:
                # vLLM's validators look into some fields before their types are checked.
                raise ApiError(400, f"a field has the wrong shape: {error!r}") from None
            except Exception as error:
                raise from_exception(error) from None

        is_large = len(data) > _THREADED_BODY_BYTES
        return Exchange(await asyncio.to_thread(read) if is_large else read())

    return endpoint

"""The routes that are about the cluster rather than the model."""

from typing import Any

import grpc
from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from google.protobuf.message import Message

from gateway.admin_routes import admin_routes
from gateway.auth import ANY_KEY
from gateway.dashboard.routes import dashboard_routes
from gateway.errors import error_response
from gateway.relay import Relay


def cluster_routes(relay: Relay) -> APIRouter:
    routes = APIRouter()
    routes.include_router(admin_routes(relay))

    @routes.get("/v1/cluster", dependencies=[ANY_KEY])
    async def cluster() -> Response:
        try:
            view = await relay.get_cluster()
        except grpc.aio.AioRpcError:
            return error_response(503, "no router answers")
        workers = [_as_json(worker) for worker in view.workers]
        return JSONResponse({"workers": workers, "metrics_urls": list(view.metrics_urls)})

    @routes.get("/ready")
    async def ready() -> Response:
        try:
            view = await relay.get_cluster()
        except grpc.aio.AioRpcError:
            return error_response(503, "no router answers")
        if not any(worker.role == "decode" and worker.state == "ready" for worker in view.workers):
            return error_response(503, "no decode worker is ready")
        return Response()

    routes.include_router(dashboard_routes(relay, _as_json))
    return routes


def _as_json(message: Message) -> dict[str, Any]:
    """Protobuf's own JSON would omit zeros and quote 64-bit numbers."""
    values = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    return {
        name: dict(value) if hasattr(value, "items") else value for name, value in values.items()
    }

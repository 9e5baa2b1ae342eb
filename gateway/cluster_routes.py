"""The routes that are about the cluster rather than the model."""

import grpc
from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from cluster_api.proto.router_pb2 import GetClusterRequest
from gateway.admin_routes import admin_routes
from gateway.auth import ANY_KEY
from gateway.cluster_view import describe_cluster
from gateway.dashboard.routes import dashboard_routes
from gateway.errors import error_response
from gateway.relay import Relay


def cluster_routes(relay: Relay) -> APIRouter:
    routes = APIRouter()
    routes.include_router(admin_routes(relay))

    @routes.get("/v1/cluster", dependencies=[ANY_KEY])
    async def cluster() -> Response:
        return JSONResponse(await describe_cluster(relay))

    @routes.get("/ready")
    async def ready() -> Response:
        try:
            view = await relay.stub.GetCluster(GetClusterRequest(is_probe=True), timeout=2)
        except grpc.aio.AioRpcError:
            return error_response(503, "no router answers")
        if not any(worker.role == "decode" and worker.state == "ready" for worker in view.workers):
            return error_response(503, "no decode worker is ready")
        return Response()

    routes.include_router(dashboard_routes(relay))
    return routes

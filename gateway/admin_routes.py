"""The routes that change or test the cluster."""

from collections.abc import Awaitable

import grpc
from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from pydantic import BaseModel, Field

from cluster_api.proto import router_pb2
from gateway.auth import ADMIN_KEY
from gateway.errors import error_response
from gateway.relay import Relay

_TIMEOUT_SECONDS = 5
_FABRIC_SECONDS = 3600
_STATUSES = {grpc.StatusCode.NOT_FOUND: 404, grpc.StatusCode.INVALID_ARGUMENT: 400}


class DrainBody(BaseModel):
    worker: str = Field(min_length=1, max_length=300)


class FabricBody(BaseModel):
    worker: str = Field(default="", max_length=300)


def admin_routes(relay: Relay) -> APIRouter:
    routes = APIRouter(dependencies=[ADMIN_KEY])

    @routes.post("/v1/cluster/drain")
    async def drain(body: DrainBody) -> Response:
        request = router_pb2.DrainRequest(worker=body.worker)
        return await _answer(relay.stub.Drain(request, timeout=_TIMEOUT_SECONDS))

    @routes.post("/v1/cluster/purge")
    async def purge() -> Response:
        return await _answer(relay.stub.Purge(router_pb2.PurgeRequest(), timeout=_TIMEOUT_SECONDS))

    @routes.post("/v1/cluster/fabric")
    async def fabric(body: FabricBody) -> Response:
        request = router_pb2.CheckFabricRequest(worker=body.worker)
        return await _answer(relay.stub.CheckFabric(request, timeout=_FABRIC_SECONDS))

    return routes


async def _answer(call: Awaitable[Message]) -> Response:
    try:
        answer = await call
    except grpc.aio.AioRpcError as error:
        if status := _STATUSES.get(error.code()):
            return error_response(status, error.details() or "")
        return error_response(503, "no router answers")
    fields = MessageToDict(
        answer, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
    return JSONResponse(fields)

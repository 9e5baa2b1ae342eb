"""The routes that change or test the cluster."""

from collections.abc import Awaitable
from typing import Annotated

import grpc
from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from pydantic import BaseModel, ConfigDict, Field

from cluster_api.proto import router_pb2
from cluster_api.proto.rollout_pb2 import GetRolloutRequest, SetRolloutRequest, Shares
from gateway.auth import ADMIN_KEY
from gateway.errors import error_response
from gateway.relay import Relay

_TIMEOUT_SECONDS = 5
_FABRIC_SECONDS = 3600
_STATUSES = {
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.ABORTED: 504,
}


class DrainBody(BaseModel):
    worker: str = Field(min_length=1, max_length=300)


class FabricBody(BaseModel):
    worker: str = Field(default="", max_length=300)


class RolloutBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    percents: dict[Annotated[str, Field(max_length=300)], float] = Field(default={}, max_length=256)
    by_workers: bool = False
    rollback: bool = False
    moves_sessions: bool = False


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

    @routes.get("/v1/cluster/rollout")
    async def get_rollout() -> Response:
        return await _answer(relay.stub.GetRollout(GetRolloutRequest(), timeout=_TIMEOUT_SECONDS))

    @routes.post("/v1/cluster/rollout")
    async def set_rollout(body: RolloutBody) -> Response:
        if bool(body.percents) + body.by_workers + body.rollback != 1:
            return error_response(400, "give one of percents, by_workers and rollback")
        request = SetRolloutRequest(rollback=True, moves_sessions=body.moves_sessions)
        if not body.rollback:
            request = SetRolloutRequest(shares=Shares(**body.model_dump(exclude={"rollback"})))
        return await _answer(relay.stub.SetRollout(request, timeout=_TIMEOUT_SECONDS))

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

"""The calls that change the cluster."""

from typing import Any

import grpc

from cluster_api.proto import router_pb2
from cluster_api.proto.router_pb2_grpc import RouterServicer
from cluster_api.proto.worker_pb2 import Command
from router.workers.fleet import Fleet


class AdminCalls(RouterServicer):
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def Drain(
        self, request: router_pb2.DrainRequest, context: Any
    ) -> router_pb2.DrainResponse:
        workers = [
            worker
            for worker in self._fleet.connected()
            if request.worker in (worker.id, worker.address, worker.id.rpartition("-")[0])
        ]
        if not workers:
            message = f"no worker is called {request.worker[:200]!r}"
            await context.abort(grpc.StatusCode.NOT_FOUND, message)
        if len(workers) > 1:
            message = f"{request.worker!r} could be {' or '.join(each.id for each in workers)}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, message)
        workers[0].is_draining = True
        workers[0].send(Command(drain=True))
        return router_pb2.DrainResponse(worker_id=workers[0].id)

    async def Purge(
        self, request: router_pb2.PurgeRequest, context: Any
    ) -> router_pb2.PurgeResponse:
        workers = self._fleet.connected()
        for worker in workers:
            worker.send(Command(purge=True))
        return router_pb2.PurgeResponse(worker_ids=[worker.id for worker in workers])

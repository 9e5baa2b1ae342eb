"""The calls that change or test the cluster."""

import asyncio
from typing import Any

import grpc

from cluster_api.proto import router_pb2
from cluster_api.proto.rollout_pb2 import GetRolloutRequest, Rollout, SetRolloutRequest
from cluster_api.proto.router_pb2_grpc import RouterServicer
from cluster_api.proto.worker_pb2 import Command
from router.fabric import check_fabric
from router.rollout.keeper import RolloutKeeper
from router.rollout.stats import VersionStats
from router.workers.fleet import Fleet, WorkerHandle

_STORE_SECONDS = 3.0


class AdminCalls(RouterServicer):
    def __init__(self, fleet: Fleet, rollout: RolloutKeeper) -> None:
        self._fleet, self._rollout = fleet, rollout
        self.versions = VersionStats(fleet, rollout)
        self._fabric_turn = asyncio.Lock()

    async def Drain(
        self, request: router_pb2.DrainRequest, context: Any
    ) -> router_pb2.DrainResponse:
        workers = await self._find(request.worker, context)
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

    async def CheckFabric(
        self, request: router_pb2.CheckFabricRequest, context: Any
    ) -> router_pb2.Fabric:
        wanted = await self._find(request.worker, context) if request.worker else None
        async with self._fabric_turn:  # two at once would halve each other's rates
            links = await check_fabric(self._fleet, lambda each: wanted is None or each in wanted)
        return router_pb2.Fabric(links=links)

    async def GetRollout(self, request: GetRolloutRequest, context: Any) -> Rollout:
        return self.versions.describe()

    async def SetRollout(self, request: SetRolloutRequest, context: Any) -> Rollout:
        try:
            self._rollout.change(request)
            await asyncio.wait_for(self._rollout.is_stored.wait(), _STORE_SECONDS)
        except ValueError as problem:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(problem)[:500])
        except TimeoutError:
            message = "this router has the new shares, but no worker has stored them yet"
            await context.abort(grpc.StatusCode.ABORTED, message)
        return self.versions.describe()

    async def _find(self, name: str, context: Any) -> list[WorkerHandle]:
        workers = [
            worker
            for worker in self._fleet.connected()
            if name in (worker.id, worker.address, worker.id.rpartition("-")[0])
        ]
        if not workers:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"no worker is called {name[:200]!r}")
        return workers

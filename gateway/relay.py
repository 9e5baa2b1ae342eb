"""The gateway's stream to a router."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from itertools import cycle

import grpc

from cluster_api.channels import join_address, open_channel
from cluster_api.config import Config
from cluster_api.errors import error_output
from cluster_api.outbox import Outbox
from cluster_api.proto import router_pb2
from cluster_api.proto.generation_pb2 import Error, GenerateRequest, Output
from cluster_api.proto.router_pb2_grpc import RouterStub

logger = logging.getLogger(__name__)

_REDIAL_SECONDS = 0.1


class Relay:
    def __init__(self, config: Config, deliver: Callable[[Sequence[Output]], None]) -> None:
        """`deliver` gets each request's outputs until one has a finish, or it is cancelled."""
        addresses = config.gateway.routers or [join_address(config.host, config.router_port)]
        self._stubs = [RouterStub(open_channel(config, address)) for address in addresses]
        self._stub = self._stubs[0]
        self._deliver = deliver
        self._outbox: Outbox[GenerateRequest | str] | None = None
        self._open: set[str] = set()
        self._task = asyncio.create_task(self._keep())

    def submit(self, request: GenerateRequest) -> None:
        if self._outbox is None:
            self._deliver(
                [error_output(request.request_id, Error.UNAVAILABLE, "no router answers")]
            )
        else:
            self._open.add(request.request_id)
            self._outbox.put(request)

    def cancel(self, request_id: str) -> None:
        if self._outbox is not None and request_id in self._open:
            self._open.remove(request_id)
            self._outbox.put(request_id)

    async def get_cluster(self) -> router_pb2.Cluster:
        """Raises grpc.aio.AioRpcError if no router answers."""
        return await self._stub.GetCluster(router_pb2.GetClusterRequest(), timeout=2)

    def close(self) -> None:
        self._task.cancel()

    async def _keep(self) -> None:
        for stub in cycle(self._stubs):
            self._stub = stub
            outbox = Outbox[GenerateRequest | str]()
            try:
                async for batch in self._stub.Relay(_pack(b) async for b in outbox.batches()):
                    self._outbox = outbox
                    outputs = [one for one in batch.outputs if one.request_id in self._open]
                    self._open -= {one.request_id for one in outputs if one.finish}
                    self._deliver(outputs)
            except grpc.aio.AioRpcError as error:
                logger.debug("the stream to the router ended: %s", error.details())
            outbox.close()
            lost, self._open, self._outbox = self._open, set(), None
            self._deliver([error_output(i, Error.UNAVAILABLE, "the router was lost") for i in lost])
            await asyncio.sleep(_REDIAL_SECONDS)


def _pack(items: list[GenerateRequest | str]) -> router_pb2.RelayRequests:
    return router_pb2.RelayRequests(
        requests=[item for item in items if not isinstance(item, str)],
        cancels=[item for item in items if isinstance(item, str)],
    )

"""Telling each router of this gateway, and noting which of them answer."""

import asyncio
from collections.abc import Mapping
from typing import TYPE_CHECKING

import grpc

from cluster_api.channels import join_address
from cluster_api.config import Config
from cluster_api.proto.roster_pb2 import ComponentStatus

if TYPE_CHECKING:
    from cluster_api.proto.router_pb2_grpc import RouterAsyncStub

_PERIOD_SECONDS = 1.0
_TIMEOUT_SECONDS = 2.0


class RouterGreeter:
    """Owns one task for each router. For display only: the relay finds a live router by itself."""

    def __init__(self, config: Config, stubs: Mapping[str, "RouterAsyncStub"]) -> None:
        """Make it on the event loop. `stubs` are by address."""
        address = join_address(config.reachable_host, config.port)
        url = f"{'https' if config.security.tls.http else 'http'}://{address}/metrics"
        self.own = ComponentStatus(role="gateway", address=address, state="ready", metrics_url=url)
        self.routers: dict[str, ComponentStatus] = {}
        self._tasks = [asyncio.create_task(self._greet(*each)) for each in stubs.items()]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _greet(self, address: str, stub: "RouterAsyncStub") -> None:
        last = ComponentStatus(role="router", address=address)
        while True:
            try:
                last = await stub.Greet(self.own, timeout=_TIMEOUT_SECONDS)
            except grpc.aio.AioRpcError:
                # It stays among Prometheus's targets, which then reports it as down.
                last.state, last.running = "unreachable", 0
            self.routers[address] = last
            await asyncio.sleep(_PERIOD_SECONDS)

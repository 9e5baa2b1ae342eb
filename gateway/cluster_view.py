"""The whole cluster, as `/v1/cluster`, the dashboard and Prometheus are told of it."""

import asyncio
from typing import Any

import grpc
from google.protobuf.message import Message

from cluster_api.channels import join_address, open_channel
from cluster_api.config import Config
from cluster_api.proto.roster_pb2 import ComponentStatus
from cluster_api.proto.router_pb2_grpc import RouterStub
from gateway.errors import ApiError
from gateway.relay import Relay

_GREETING_SECONDS = 1.0
_LISTS = {"gateways": ("gateway",), "routers": ("router",), "stores": ("master", "store")}


class ClusterView:
    """Owns a task for each of this gateway's routers, which greets it and notes its answer.

    Make it on the event loop. The router in use knows the rest, but not one that is down.
    """

    def __init__(self, config: Config, relay: Relay) -> None:
        self._relay = relay
        address = join_address(config.reachable_host, config.port)
        url = f"{'https' if config.security.tls.http else 'http'}://{address}/metrics"
        self.own = ComponentStatus(role="gateway", address=address, state="ready", metrics_url=url)
        self._routers: dict[str, ComponentStatus] = {}
        addresses = config.gateway.routers or [join_address(config.host, config.router_port)]
        self._tasks = [asyncio.create_task(self._greet(config, each)) for each in addresses]

    async def describe(self) -> dict[str, Any]:
        """The body of `/v1/cluster`. Raises ApiError."""
        try:
            cluster = await self._relay.get_cluster()
        except grpc.aio.AioRpcError:
            raise ApiError(503, "no router answers") from None
        found = {
            each.metrics_url or f"{each.role} {each.address}": each
            for each in (*cluster.components, *self._routers.values(), self.own)
        }
        components = sorted(found.values(), key=lambda each: (each.role, each.address))
        return {
            "workers": [_as_json(worker) for worker in cluster.workers],
            **{
                name: [_as_json(each) for each in components if each.role in roles]
                for name, roles in _LISTS.items()
            },
            "metrics_urls": list(cluster.metrics_urls),
        }

    async def _greet(self, config: Config, address: str) -> None:
        async with open_channel(config, address) as channel:
            stub, last = RouterStub(channel), ComponentStatus()
            while True:
                try:
                    last = await stub.Greet(self.own, timeout=2 * _GREETING_SECONDS)
                except grpc.aio.AioRpcError:
                    # It stays among Prometheus's targets, which then reports it as down.
                    self._routers[address] = ComponentStatus(
                        role="router",
                        address=last.address or address,
                        state="unreachable",
                        metrics_url=last.metrics_url,
                    )
                else:
                    self._routers[address] = last
                await asyncio.sleep(_GREETING_SECONDS)


def _as_json(message: Message) -> dict[str, Any]:
    """Protobuf's own JSON would omit zeros and quote 64-bit numbers."""
    values = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    return {
        name: dict(value) if hasattr(value, "items") else value for name, value in values.items()
    }

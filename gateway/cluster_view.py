"""The whole cluster, as `/v1/cluster`, the dashboard and Prometheus are told of it."""

from typing import Any

import grpc
from google.protobuf.message import Message

from gateway.errors import ApiError
from gateway.relay import Relay

_LISTS = {"gateways": ("gateway",), "routers": ("router",), "stores": ("master", "store")}


async def describe_cluster(relay: Relay) -> dict[str, Any]:
    """The body of `/v1/cluster`. Raises ApiError."""
    try:
        cluster = await relay.get_cluster()
    except grpc.aio.AioRpcError:
        raise ApiError(503, "no router answers") from None
    # The router in use knows the rest, but not a router that is down.
    found = {
        each.metrics_url or f"{each.role} {each.address}": each
        for each in (*cluster.components, *relay.greeter.routers.values(), relay.greeter.own)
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


def _as_json(message: Message) -> dict[str, Any]:
    """Protobuf's own JSON would omit zeros and quote 64-bit numbers."""
    values = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    return {
        name: dict(value) if hasattr(value, "items") else value for name, value in values.items()
    }

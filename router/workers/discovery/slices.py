"""From Kubernetes' EndpointSlices, as JSON, to workers' addresses."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from cluster_api.channels import join_address

Json = Mapping[str, Any]


def worker_addresses(slices: Iterable[Json]) -> set[str]:
    """A pod in several slices (two address families, or a move between them) counts once."""
    addresses: dict[tuple[str, int], str] = {}
    for one in sorted(slices, key=lambda one: one["addressType"] != "IPv4"):
        for endpoint in filter(_is_wanted, one.get("endpoints") or ()):
            host = endpoint["addresses"][0]
            pod = (endpoint.get("targetRef") or {}).get("name", host)
            for port in _worker_ports(one):
                addresses.setdefault((pod, port), join_address(host, port))
    return set(addresses.values())


def _is_wanted(endpoint: Json) -> bool:
    """A terminating pod stays until it is gone, since it needs its routers in order to drain."""
    conditions = endpoint.get("conditions") or {}
    return conditions.get("ready") is not False or bool(conditions.get("terminating"))


def _worker_ports(one: Json) -> Iterator[int]:
    for port in one.get("ports") or ():
        # A Service with one port need not name it.
        if port.get("port") and (port.get("name") or "grpc").partition("-")[0] == "grpc":
            yield port["port"]

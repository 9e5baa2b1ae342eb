from pydantic import Field

from cluster_api.config.section import Address, Port, PortOrAny, Section


class RouterConfig(Section):
    port: Port | None = None
    """The gRPC port, if not the one after the gateway's."""
    metrics_port: PortOrAny = 0
    """0 takes any free port; `/v1/cluster` lists it."""
    workers: list[Address] = Field(default_factory=list)
    """The workers' gRPC addresses. `baton up` fills this in."""

"""What the HTTP layer and the engine client share about one request, past vLLM's handlers."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from cluster_api.proto.generation_pb2 import ROUTE_AUTO, Error, Placement, Reuse, Route


@dataclass
class RequestContext:
    route: "Route.ValueType" = ROUTE_AUTO
    checkpoints: list[int] = field(default_factory=list)
    placement: Placement | None = None
    reuse: Reuse | None = None
    error: Error | None = None
    """Why the cluster failed the request, which decides the HTTP status."""


CURRENT: ContextVar[RequestContext] = ContextVar("baton_request")

from pathlib import Path
from typing import Annotated

from pydantic import ByteSize, Field

from cluster_api.config.section import Address, Bytes, Flags, Port, Seconds, Section

Count = Annotated[int, Field(ge=1)]


class Limits(Section):
    body_bytes: Count = 64 << 20
    """The size of one request."""
    all_bodies_bytes: Count = 512 << 20
    """Of one process's open requests. An upload counts twice, and one body always fits."""
    connections: Annotated[int, Field(ge=16)] = 16_384
    """In one process. At this limit, a new one takes the place of an idle one."""
    json_values: Count = 4_000_000
    """The brackets and commas in one request, which bound the time that parsing it takes."""
    nesting: Annotated[int, Field(ge=8, le=200)] = 64
    """How deep its arrays and objects go."""
    messages: Count = 50_000
    """Messages, or input items, in one request."""
    tools: Count = 2048
    """Tools in one request."""
    images: Annotated[int, Field(ge=0)] = 600
    """Images in one request."""
    image_bytes: Annotated[int, Field(ge=1, le=448 << 20)] = 448 << 20
    """Their resized pixels, at 3 bytes each, times `n`. They travel in one gRPC message."""
    choices: Count = 128
    """`n`, times the number of prompts."""


class GatewayConfig(Section):
    routers: list[Address] = Field(default_factory=list)
    """The routers' gRPC addresses. By default, the one on this host."""
    vllm_args: Flags = Field(default_factory=list)
    """Flags for vLLM's frontend, as `vllm serve` takes them."""
    grpc_port: Port | None = None
    """If set, the gateway also serves text over gRPC, on this port."""
    processes: Annotated[int, Field(ge=1, le=256)] = 1
    """How many processes share the port. Each uses one core at most."""
    token_cache_bytes: Annotated[int, Field(ge=0)] = 256 << 20
    """For the token ids of recent K3 messages, in each process: 4 bytes a token."""
    events_per_second: Count = 4000
    """Above this rate in one process, tokens wait up to 0.1 s and go out several to an event."""
    heartbeat_seconds: Seconds = 5
    """A stream that has been silent for this long gets an empty event."""
    header_seconds: Seconds = 10
    """The time that a client has for its TLS handshake and a request's headers."""
    stall_seconds: Seconds = 60
    """A client that sends or reads nothing for this long loses its request."""
    drain_seconds: Annotated[int, Field(ge=0)] = 600
    """How long running requests may go on after SIGTERM. SIGINT ends them within a second."""
    image_domains: list[str] = Field(default_factory=list)
    """The hosts from which image URLs are fetched. With none, only `data:` URLs are taken."""
    trace_path: Path | None = None
    """A folder for a trace of live traffic, which `--trace` reads. Unset, none is recorded."""
    trace_bytes: Bytes = Field(default=ByteSize(256 << 20), ge=64 << 10)
    """The most that the trace takes. Its oldest files are removed."""
    limits: Limits = Limits()

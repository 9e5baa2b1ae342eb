"""The top level of the configuration."""

import json
import os
import socket
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, SecretStr

from cluster_api.config.admission import AdmissionConfig
from cluster_api.config.autoscale import AutoscaleConfig
from cluster_api.config.discovery import DiscoveryConfig
from cluster_api.config.gateway import GatewayConfig
from cluster_api.config.health import HealthConfig
from cluster_api.config.host_cache import HostCacheConfig
from cluster_api.config.pool import PoolConfig
from cluster_api.config.ray import RayConfig
from cluster_api.config.retention import RetentionConfig
from cluster_api.config.router import RouterConfig
from cluster_api.config.section import Flags, Section
from cluster_api.config.security import SecurityConfig
from cluster_api.config.telemetry import TelemetryConfig
from cluster_api.config.transfer import TransferConfig
from cluster_api.config.worker import DecodeConfig, PrefillConfig, WorkerConfig


class Config(Section):
    model: Annotated[str, Field(min_length=1)] = "k3-mini"
    """`k3-mini`, `k3-rank`, a folder, or a Hugging Face name."""
    model_revision: Annotated[str, Field(min_length=1)] | None = None
    """The commit, tag or branch of a Hugging Face model. Pin a commit if its code is trusted."""
    model_cache: Path | None = None
    """A Hugging Face cache that others fill. It is only read, and only if the hub fails."""
    served_model_name: str | None = None
    """The name that clients ask for, if not `model`."""
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address that components listen on."""
    advertise_host: str | None = None
    """The address at which other machines reach this one, if not `host`."""
    port: Annotated[int, Field(ge=1, le=65534)] = 8000
    """The gateway's port. The router's gRPC service takes the next one."""
    vllm_args: Flags = Field(default_factory=list)
    """Flags for every vLLM engine."""

    gateway: GatewayConfig = GatewayConfig()
    router: RouterConfig = RouterConfig()
    worker: WorkerConfig = WorkerConfig()
    prefill: PrefillConfig = PrefillConfig()
    decode: DecodeConfig = DecodeConfig()
    transfer: TransferConfig = TransferConfig()
    retention: RetentionConfig = RetentionConfig()
    host_cache: HostCacheConfig = HostCacheConfig()
    pool: PoolConfig = PoolConfig()
    security: SecurityConfig = SecurityConfig()
    health: HealthConfig = HealthConfig()
    admission: AdmissionConfig = AdmissionConfig()
    autoscale: AutoscaleConfig = AutoscaleConfig()
    discovery: DiscoveryConfig = DiscoveryConfig()
    ray: RayConfig = RayConfig()
    telemetry: TelemetryConfig = TelemetryConfig()

    @property
    def model_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def router_port(self) -> int:
        return self.router.port or self.port + 1

    @property
    def reachable_host(self) -> str:
        if self.advertise_host:
            return self.advertise_host
        if self.host in ("0.0.0.0", "::"):
            # Not a setting: the ranks of one engine share their settings, but not their machine.
            return os.environ.get("VLLM_HOST_IP") or socket.gethostbyname(socket.gethostname())
        return self.host

    def dump_with_secrets(self) -> str:
        """As JSON that loads back into an equal configuration."""
        return json.dumps(
            self.model_dump(),
            default=lambda one: one.get_secret_value() if isinstance(one, SecretStr) else str(one),
        )

    def for_ranks(self) -> dict[str, Any]:
        """The part that travels in vLLM's configuration, which vLLM logs: never a secret."""
        sections = {"host", "advertise_host", "worker", "transfer", "retention", "pool"}
        return self.model_dump(mode="json", include=sections | {"host_cache"})

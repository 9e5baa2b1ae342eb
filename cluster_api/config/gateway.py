from pydantic import Field

from cluster_api.config.section import Address, Flags, Section


class GatewayConfig(Section):
    routers: list[Address] = Field(default_factory=list)
    """The routers' gRPC addresses. By default, the one on this host."""
    vllm_args: Flags = Field(default_factory=list)
    """Flags for vLLM's frontend, as `vllm serve` takes them."""

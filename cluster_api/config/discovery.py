from typing import Annotated

from pydantic import Field

from cluster_api.config.section import Section

KubernetesName = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$")]


class DiscoveryConfig(Section):
    services: list[KubernetesName] = Field(default_factory=list)
    """Kubernetes Services to follow. Each port named `grpc` or `grpc-*` is one worker."""
    namespace: KubernetesName = "default"
    """The namespace of those Services."""
    kubeconfig: str | None = None
    """How to reach the API server from outside. By default, as the pod's service account."""
    file: str | None = None
    """A file with one worker's HOST:PORT on each line, read again whenever it changes."""

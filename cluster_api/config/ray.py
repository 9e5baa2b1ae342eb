from typing import Annotated

from pydantic import Field

from cluster_api.config.section import Section

Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class RayConfig(Section):
    address: Annotated[str, Field(min_length=1)] | None = None
    """The Ray cluster on which `baton up` places workers: HOST:PORT, or `auto`."""
    namespace: str = "baton"
    """The Ray namespace of its actors and placement groups."""
    cpus_per_rank: Amount = 1
    """The CPUs that each rank reserves."""
    gpus_per_rank: Annotated[int, Field(ge=0, le=1)] | None = None
    """By default 1 if the cluster has a GPU at the start. Set it if nodes come on demand."""
    prefill_resources: dict[str, Amount] = Field(default_factory=dict)
    """More that each prefill rank reserves, such as `{"accelerator_type:H200": 0.001}`."""
    decode_resources: dict[str, Amount] = Field(default_factory=dict)
    """More that each decode rank reserves."""
    placement_group: str | None = None
    """Where vLLM's Ray executor puts this worker's ranks. `baton up` fills this in."""

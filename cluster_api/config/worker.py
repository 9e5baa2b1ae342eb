from pydantic import Field, NonNegativeInt, PositiveInt

from cluster_api.config.section import Flags, Port, PortOrAny, Section


class WorkerConfig(Section):
    port: Port = 8100
    """The worker protocol's port. `baton up` picks free ones."""
    metrics_port: PortOrAny = 0
    """0 takes any free port; `/v1/cluster` lists it."""
    name: str | None = Field(default=None, pattern=r"^[\w.-]{1,100}$")
    """The start of the worker's id, if not its role. The rest changes with every start."""
    weights_id: str | None = None
    """Names the weights, in place of a digest of their files."""
    grammar_seconds: PositiveInt = 30
    """The CPU time, over all threads, in which a grammar must compile. Gateways use it too."""
    prompt_graphs: bool = True
    """On a GPU, replay steps with small prompts from CUDA graphs."""


class PrefillConfig(Section):
    count: NonNegativeInt = 1
    """Workers that `baton up` starts. With none, the cluster is colocated."""
    vllm_args: Flags = Field(default_factory=list)
    """Flags for prefill engines only."""


class DecodeConfig(Section):
    count: PositiveInt = 1
    """Workers that `baton up` starts."""
    vllm_args: Flags = Field(default_factory=list)
    """Flags for decode engines only."""
    prefill_share: float = Field(default=0.5, gt=0, le=1)
    """While a worker has streams, the most of its time that steps with a prompt may take."""

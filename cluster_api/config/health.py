from typing import Annotated

from pydantic import Field

from cluster_api.config.section import Seconds, Section


class HealthConfig(Section):
    stall_seconds: Seconds = 20.0
    """A worker whose engine shows no progress for this long leaves rotation."""
    hang_seconds: Seconds = 600.0
    """A worker exits, to be restarted, if one step takes this long."""
    canary_seconds: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 10.0
    """How often each worker answers the canary prompt. 0 turns periodic canaries off."""
    canary_tolerance: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """On logprobs. By default 0.01 in float32, and otherwise from each worker's measured noise."""
    failover_seconds: Seconds = 60.0
    """How long an interrupted request waits for another worker or router before it fails."""
    drain_seconds: Seconds = 60.0
    """The longest that a draining worker keeps streams which have nowhere to go."""
    warm_up: bool = True
    """Run every kind of request once before serving, so that no kernel compiles on a user's."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from cluster_api.config.section import Seconds, Section

_Weight = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Wait = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Share = Annotated[float, Field(ge=0, le=1)]


class AdmissionConfig(Section):
    first_token_seconds: Seconds | None = None
    """A request that would wait too long to meet this is refused with 429. Unset: no target."""
    inter_token_seconds: Seconds | None = None
    """A decode worker takes no work that would push its mean gap between tokens past this."""
    max_queue_seconds: Seconds = 600.0
    """The longest that a request waits in the router, whatever the targets."""
    max_queued_requests: NonNegativeInt = 1024
    """Requests that may wait in one router."""
    max_queued_tokens: PositiveInt = 32_000_000
    """Prompt tokens that may wait in one router. Each takes about nine bytes."""
    tenant_weights: dict[str, _Weight] = Field(default_factory=dict)
    """Each tenant's share of a full cluster, relative to the others'. The default is 1."""
    output_token_cost: _Weight = 4.0
    """In shares, an output token counts as this many computed prompt tokens."""
    stream_delay_weight: _Share = 0.25
    """In placement, what a second's delay to a running stream counts, in first-token seconds."""
    gather_share: _Share = 0.0
    """A cold prompt waits this share of its prefill time, 50 ms at most, for others like it."""
    session_wait_seconds: _Wait = 240.0
    """The longest that a session waits for room in overflowing tiers. 0: none ever waits."""
    session_idle_seconds: Seconds = 120.0
    """A session that has sent nothing for this long has lost its place, at the latest."""

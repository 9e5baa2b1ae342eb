from pydantic import Field, NonNegativeInt, PositiveInt

from cluster_api.config.section import Section


class RetentionConfig(Section):
    interval_tokens: NonNegativeInt = 0
    """Also keep a state every so many tokens. 0 keeps none."""
    ladder_min_tokens: NonNegativeInt | None = None
    """A prompt keeps up to seven evenly spaced states, at least this far apart. 0 keeps none.

    By default 8,192 on a GPU and 256 on a CPU.
    """
    half_life: float = Field(default=0.0625, gt=0, allow_inf_nan=False)
    """An unused snapshot's worth halves each time that this share of the cache is refilled."""
    replay_step_tokens: PositiveInt = 256
    """With speculation: the most of a finished answer computed again in one step beside streams."""

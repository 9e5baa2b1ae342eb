from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from cluster_api.config.section import Seconds, Section

Share = Annotated[float, Field(gt=0, lt=1)]


class AutoscaleConfig(Section):
    enabled: bool = False
    """Whether the Ray launcher follows `baton_wanted_workers`. Routers export it either way."""
    min_prefill: NonNegativeInt = 1
    """The fewest prefill workers to ask for. A colocated cluster asks for none."""
    max_prefill: NonNegativeInt = 64
    """The most prefill workers to ask for."""
    min_decode: PositiveInt = 1
    """The fewest decode workers to ask for."""
    max_decode: PositiveInt = 64
    """The most decode workers to ask for."""
    high_load: Share = 0.8
    """A pool grows when its workers carry more than this share of what they can."""
    low_load: Share = 0.6
    """A pool shrinks only as far as leaves its workers below this share."""
    window_seconds: Seconds = 10
    """The time constant with which load is averaged."""
    up_seconds: Seconds = 15
    """How long a pool must be short of workers before it grows."""
    down_seconds: Seconds = 300
    """How long a pool must have workers to spare before it shrinks."""
    change_roles: bool = False
    """Whether a worker may move, live, to a pool whose engines are set up like its own."""
    role_change_seconds: Seconds = 30
    """How long one pool must be short, and the other have a worker to spare, before it moves."""

    @model_validator(mode="after")
    def _is_ordered(self) -> Self:
        for low, high in (
            ("min_prefill", "max_prefill"),
            ("min_decode", "max_decode"),
            ("low_load", "high_load"),
        ):
            if getattr(self, low) > getattr(self, high):
                raise ValueError(f"{low} must not exceed {high}")
        return self

"""What is measured, and at what size."""

from typing import Literal

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from cluster_api.errors import UserError

_FORMER_NAMES = {"replays": "runs", "sessions": "loads", "replay_seconds": "fleet_seconds"}


class Sizes(BaseModel):
    """The defaults are for k3-rank on one H200."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = "k3-rank"
    context_tokens: PositiveInt = 131_072
    num_prefill: PositiveInt = 1
    num_decode: PositiveInt = 1
    cache_bytes: ByteSize = ByteSize(12 << 30)
    """Every system has `num_prefill + num_decode` times this much cache in all."""
    store_bytes: ByteSize = ByteSize(12 << 30)
    """Likewise its host memory: Baton's tiers and pool, Mooncake Store, or vLLM's offloading."""
    baton_prefill_tier_share: float = Field(default=0.28, ge=0, lt=1)
    baton_decode_tier_share: float = Field(default=0.7, ge=0, lt=1)
    """The parts of Baton's host memory that each role's tiers have. The pool has the rest."""
    baton_prefill_share: float = Field(default=0.25, gt=0, lt=1)
    connectors_prefill_share: float = Field(default=0.25, gt=0, lt=1)
    """The part of a system's cache that its prefill engines have."""
    connectors_store: Literal["mooncake", "offload", "none"] = "offload"
    """What holds the connectors' host memory: one Mooncake Store for all engines, vLLM's own
    offloading on the prefill engines alone, or nothing."""
    tuned_flags: bool = True
    """On a GPU: the flags that were found best for agents' sessions, or else plain ones."""
    working_bytes: ByteSize = ByteSize(6 << 30)
    """An engine's GPU memory beside weights and cache. It decides what starts together."""

    scale: PositiveFloat = 1.0
    turns: PositiveInt = 12
    """A session is chosen if this many of its first turns fit the context, and ends there."""
    pause_scale: NonNegativeFloat = 0.5
    max_pause_seconds: NonNegativeFloat = 6
    first_token_target: PositiveFloat = 2.0
    inter_token_target: PositiveFloat = 0.04

    loads: list[PositiveInt] = [6, 10]
    runs: PositiveInt = 1
    fleet_seconds: PositiveFloat = 30
    stagger_seconds: NonNegativeFloat = 6
    concurrency: PositiveInt | None = None
    """A limit on the sessions that are open at once."""
    prime_turns: NonNegativeInt = 1
    """Sessions are taken up after this many turns. The last of those is sent unmeasured."""
    prime_concurrency: PositiveInt = 2
    keep_primed_text: bool = False
    """Whether primed prompts have the same text in every run, so that each is computed once."""
    burst_sessions: PositiveInt = 8
    burst_runs: PositiveInt = 1
    burst_seconds: PositiveFloat = 25
    verify_concurrency: PositiveInt = 4

    repeats: PositiveInt = 4
    """After one that is thrown away."""
    warm_tokens: list[PositiveInt] = [40_000, 100_000]
    answer_tokens: PositiveInt = 300
    new_tokens: list[PositiveInt] = [16, 200, 650]
    cold_tokens: list[PositiveInt] = [8_192]
    streams: list[PositiveInt] = [1, 32]
    stream_tokens: PositiveInt = 448
    delayed_streams: PositiveInt = 16

    warm_up_seconds: float = 120
    prime_seconds: float = 60
    idle_seconds: float = 8
    warm_seconds: float = 60
    chat_seconds: float = 40
    delay_seconds: float = 30
    cold_seconds: float = 20
    streams_seconds: float = 30
    verify_seconds: float = 120
    kernels_seconds: float = 60
    """Time limits for one row. A part keeps the samples that it had by then."""

    @property
    def num_engines(self) -> int:
        """In a disaggregated system."""
        return self.num_prefill + self.num_decode

    @property
    def total_cache_bytes(self) -> int:
        return self.cache_bytes * self.num_engines

    @property
    def total_store_bytes(self) -> int:
        return self.store_bytes * self.num_engines

    def split_store(self) -> tuple[int, int, int]:
        """Baton's host memory: all prefill workers' tiers, all decode workers', and the pool."""
        prefill = int(self.total_store_bytes * self.baton_prefill_tier_share)
        decode = int(self.total_store_bytes * self.baton_decode_tier_share)
        if prefill + decode >= self.total_store_bytes:
            raise UserError("the shares of Baton's tiers must leave some memory for its pool")
        return prefill, decode, self.total_store_bytes - prefill - decode

    def split_cache(self, prefill_share: float) -> tuple[int, int]:
        """The bytes of each prefill engine, and of each decode engine."""
        prefill = int(self.total_cache_bytes * prefill_share)
        return prefill // self.num_prefill, (self.total_cache_bytes - prefill) // self.num_decode


_CPU = {
    "model": "k3-mini",
    "context_tokens": 4_096,
    "cache_bytes": 1 << 30,
    "store_bytes": 1 << 30,
    "connectors_store": "mooncake",
    "connectors_prefill_share": 0.5,
    "scale": 1 / 32,
    "inter_token_target": 0.2,
    "loads": [4, 8],
    "prime_seconds": 120,
    "idle_seconds": 15,
    "repeats": 3,
    "warm_tokens": [2_500],
    "answer_tokens": 90,
    "new_tokens": [130],
    "cold_tokens": [2_048],
    "streams": [1, 8],
    "stream_tokens": 96,
    "delayed_streams": 4,
    "warm_seconds": 70,
    "chat_seconds": 70,
    "delay_seconds": 70,
    "cold_seconds": 50,
    "streams_seconds": 40,
}
_SMOKE = _CPU | {
    "scale": 1 / 128,
    "pause_scale": 0.05,
    "loads": [2, 3],
    "fleet_seconds": 3,
    "stagger_seconds": 0.5,
    "burst_sessions": 3,
    "burst_seconds": 3,
    "repeats": 2,
    "warm_tokens": [900],
    "answer_tokens": 16,
    "new_tokens": [16],
    "cold_tokens": [300],
    "streams": [1, 2],
    "stream_tokens": 48,
}
PRESETS = {"gpu": {}, "cpu": _CPU, "smoke": _SMOKE}


def read_sizes(preset: str, overrides: list[str]) -> Sizes:
    """`overrides` are NAME=VALUE, with commas in a list."""
    values = dict(PRESETS[preset])
    for override in overrides:
        name, _, text = override.partition("=")
        name = _FORMER_NAMES.get(name, name)
        is_list = isinstance(getattr(Sizes(), name, None), list)
        values[name] = text.split(",") if is_list else text
    try:
        return Sizes.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        known = ", ".join(Sizes.model_fields)
        raise UserError(f"--size {first['loc'][0]}: {first['msg']} (sizes: {known})") from None

"""What is measured, and at what size."""

from pydantic import BaseModel, ConfigDict, ValidationError

from cluster_api.errors import UserError


class Sizes(BaseModel):
    """The defaults are for k3-slice on one Hopper card."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = "k3-slice"
    context_tokens: int = 131_072
    cache_bytes: int = 4 << 30
    """For each engine of a disaggregated system. The colocated engine has their sum."""
    store_bytes: int = 16 << 30
    """Host memory for Mooncake Store, for each engine of a disaggregated system."""
    num_prefill: int = 1
    num_decode: int = 1

    repeats: int = 4
    """After one that is thrown away."""
    warm_tokens: list[int] = [25_000, 100_000]
    answer_tokens: int = 900
    new_tokens: int = 1_300
    cold_tokens: list[int] = [8_192, 32_000]
    streams: list[int] = [1, 32]
    stream_tokens: int = 448

    replays: int = 3
    scale: float = 0.125
    sessions: int = 8
    turns: int = 16
    concurrency: int = 8
    first_token_target: float = 0.5
    inter_token_target: float = 0.025

    warm_up_seconds: float = 120
    warm_seconds: float = 40
    cold_seconds: float = 15
    streams_seconds: float = 20
    replay_seconds: float = 90
    """Each part's time limit for one row. It keeps the samples that it had by then."""


_CPU = {
    "model": "k3-mini",
    "context_tokens": 16_384,
    "cache_bytes": 1 << 30,
    "store_bytes": 2 << 30,
    "warm_tokens": [2_500],
    "answer_tokens": 90,
    "new_tokens": 130,
    "cold_tokens": [2_048],
    "streams": [1, 8],
    "stream_tokens": 96,
    "scale": 1 / 32,
    "sessions": 6,
    "turns": 10,
    "concurrency": 4,
    "first_token_target": 1.0,
    "inter_token_target": 0.2,
    "repeats": 3,
    "warm_seconds": 70,
    "cold_seconds": 50,
    "streams_seconds": 40,
    "replay_seconds": 180,
}
_SMOKE = _CPU | {
    "repeats": 2,
    "warm_tokens": [900],
    "answer_tokens": 16,
    "cold_tokens": [300],
    "streams": [1, 2],
    "stream_tokens": 48,
    "replays": 1,
    "scale": 1 / 64,
    "sessions": 3,
    "turns": 4,
}
PRESETS = {"gpu": {}, "cpu": _CPU, "smoke": _SMOKE}


def read_sizes(preset: str, overrides: list[str]) -> Sizes:
    """`overrides` are NAME=VALUE, with commas in a list."""
    values = dict(PRESETS[preset])
    for override in overrides:
        name, _, text = override.partition("=")
        is_list = isinstance(getattr(Sizes(), name, None), list)
        values[name] = text.split(",") if is_list else text
    try:
        return Sizes.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        known = ", ".join(Sizes.model_fields)
        raise UserError(f"--size {first['loc'][0]}: {first['msg']} (sizes: {known})") from None

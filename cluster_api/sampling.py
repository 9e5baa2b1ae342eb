"""The limits on sampling that vLLM enforces only inside a step, where an error ends the engine.

vLLM's own checks of a request leave these out. Its CPU and GPU runners share them, and
`tests/engine_host/test_sampling_limits.py` holds the numbers to its source.
"""

import math
from collections.abc import Sized
from copy import copy
from typing import Any

MAX_COUNTS = {"allowed_token_ids": 1024, "logit_bias": 1024, "stop_token_ids": 128}
"""The widths of the sampler's tables."""

_INT64 = range(-(1 << 63), 1 << 63)
# The sampler works in float32. Within these bounds no value rounds to zero and no logit overflows,
# and beyond them the choice of a token no longer changes.
_MAX_BIAS, _MAX_PENALTY, _MIN_TOP_P = 1e6, 1e12, 1e-7
# These are searched for in Python after every token, between two steps or two events.
_MAX_PATTERN_TOKENS, _MAX_PHRASE_CHARS = 1024, 1 << 16


def check_count(name: str, values: Sized | None, most: int) -> None:
    if values is not None and len(values) > most:
        raise ValueError(f"{name}: {len(values)} entries are over the limit of {most}")


def check_sizes(params: Any) -> None:
    """Raises ValueError. Call it on `SamplingParams` before anything walks their lists."""
    for name, most in MAX_COUNTS.items():
        check_count(name, getattr(params, name), most)
    for name in ("stop", "bad_words"):
        if sum(map(len, getattr(params, name))) > _MAX_PHRASE_CHARS:
            raise ValueError(f"{name}: together they are over {_MAX_PHRASE_CHARS} characters")
    if params.seed is not None and params.seed not in _INT64:
        raise ValueError("seed: must fit a signed 64-bit integer")
    detection = params.repetition_detection
    if detection and detection.max_pattern_size > _MAX_PATTERN_TOKENS:
        raise ValueError(f"repetition_detection: max_pattern_size is over {_MAX_PATTERN_TOKENS}")


def without_grammar(params: Any) -> Any:
    """For vLLM's input processor, which would parse the grammar with no limit on time."""
    plain = copy(params)
    plain.structured_outputs = None
    return plain


def fit_to_runner(params: Any, num_free_tokens: int) -> None:
    """Clamps `SamplingParams` in place wherever that keeps their meaning, or raises ValueError.

    They must have been through vLLM's input processor, which adds the model's own stop tokens.
    `num_free_tokens` is what the prompt leaves of the context.
    """
    params.max_tokens = min(params.max_tokens, num_free_tokens)
    if params.min_tokens > params.max_tokens:
        raise ValueError(f"min_tokens: the context leaves room for {params.max_tokens} tokens")
    banned = {word[0] for word in params.bad_words_token_ids or () if len(word) == 1}
    if params.min_tokens:
        name = "stop_token_ids, with min_tokens and the model's own stop tokens"
        check_count(name, params.all_stop_token_ids, MAX_COUNTS["stop_token_ids"])
        if params.structured_outputs is None:  # a finished grammar outranks min_tokens
            banned |= params.all_stop_token_ids
    if params.allowed_token_ids and banned.issuperset(params.allowed_token_ids):
        raise ValueError("allowed_token_ids: bad_words or min_tokens rule out every one of them")
    for token_id, bias in (params.logit_bias or {}).items():
        if math.isnan(bias):
            raise ValueError(f"logit_bias: the bias of token {token_id} is not a number")
        params.logit_bias[token_id] = _clamp(bias, -_MAX_BIAS, _MAX_BIAS)
    params.repetition_penalty = _clamp(params.repetition_penalty, 1 / _MAX_PENALTY, _MAX_PENALTY)
    params.top_p = max(params.top_p, _MIN_TOP_P)


def _clamp(value: float, least: float, most: float) -> float:
    return min(max(value, least), most)

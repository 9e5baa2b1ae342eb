"""Finding out that a text is far over the context, without tokenising all of it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from gateway.errors import ApiError
from gateway.sliced_json import load_json_string

# Text has about four bytes to a token. So a prompt that fits is hardly ever counted twice.
_BYTES_PER_TOKEN, _MIN_BYTES = 6, 1 << 20
_SLICE_CHARS = 1 << 14
# Cutting and joining texts changes their tokens a little. Near the limit, the exact count decides.
_MARGIN = 1.1


def may_be_far_over(num_bytes: int, context_tokens: int) -> bool:
    return num_bytes > max(_MIN_BYTES, _BYTES_PER_TOKEN * context_tokens)


async def check_text_size(
    value: Any, count_tokens: Callable[[str], Awaitable[int]], context_tokens: int
) -> None:
    """Raises ApiError as soon as the strings in `value`, images aside, are over the context."""
    num_tokens, slices = 0, _slices(_strings(value))
    while text := await asyncio.to_thread(next, slices, ""):
        num_tokens += await count_tokens(text)
        if num_tokens > _MARGIN * context_tokens:
            raise too_long(num_tokens, context_tokens)


def too_long(num_tokens: int, context_tokens: int) -> ApiError:
    problem = (
        f"This model's maximum context length is {context_tokens} tokens. However, your prompt "
        f"contains at least {num_tokens} input tokens, which leaves no room for an answer."
    )
    return ApiError(400, problem, "input_tokens")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if len(key) > _SLICE_CHARS:
                yield key
            if key == "arguments" and isinstance(item, str) and "\\" in item:
                with suppress(ValueError):  # the model reads them without escapes
                    item = load_json_string(item)
            if key not in ("image_url", "id", "tool_call_id", "type"):
                yield from _strings(item)


def _slices(texts: Iterable[str]) -> Iterator[str]:
    pending = ""
    for text in texts:
        for start in range(0, len(text), _SLICE_CHARS):
            pending += text[start : start + _SLICE_CHARS]
            if len(pending) >= _SLICE_CHARS:
                yield pending
                pending = ""
    yield pending

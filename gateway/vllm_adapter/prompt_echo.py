"""Keeping a prompt's token ids out of vLLM's pydantic models, which visit each id twice.

With `return_token_ids`, a stream's first event repeats the whole prompt. The event is built with
an empty list, and the ids are written into its text afterwards.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import orjson
from vllm.entrypoints.openai.chat_completion import serving as chat
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionStreamResponse
from vllm.entrypoints.openai.completion import serving as completion
from vllm.entrypoints.openai.completion.protocol import CompletionResponseStreamChoice
from vllm.entrypoints.openai.responses import context as responses
from vllm.entrypoints.openai.responses.protocol import ResponseRawMessageAndToken

from gateway.context import CURRENT, RequestContext
from gateway.token_ids import as_packed

_KEY = '"prompt_token_ids":'  # only as a key: in a string, its quotes would be escaped


def set_prompts_aside() -> None:
    """The handlers take no event class, so the names that they call are replaced."""
    chat.ChatCompletionStreamResponse = _without_prompt(ChatCompletionStreamResponse)
    completion.CompletionResponseStreamChoice = _without_prompt(CompletionResponseStreamChoice)
    # Every response keeps its prompt for `enable_response_messages`, which is refused.
    responses.ResponseRawMessageAndToken = ResponseRawMessageAndToken.model_construct


def with_prompt(event: str, context: RequestContext) -> str:
    """Call it on each event before the handler builds the next."""
    if (token_ids := context.echoed_ids) is None:
        return event
    context.echoed_ids = None
    text = orjson.dumps(np.asarray(as_packed(token_ids)), option=orjson.OPT_SERIALIZE_NUMPY)
    return event.replace(f"{_KEY}[]", _KEY + text.decode(), 1)


def _without_prompt(model: Callable[..., Any]) -> Callable[..., Any]:
    def build(**fields: Any) -> Any:
        if token_ids := fields.get("prompt_token_ids"):
            CURRENT.get().echoed_ids, fields["prompt_token_ids"] = token_ids, []
        return model(**fields)

    return build

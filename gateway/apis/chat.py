"""Chat Completions: the fields that Baton adds to OpenAI's."""

from typing import Any

import orjson

from gateway.apis.checks import is_partial
from gateway.apis.thinking import read_chat_thinking
from gateway.apis.tools import check_declarations
from gateway.body import Body
from gateway.context import RequestContext
from gateway.errors import invalid


def prepare_chat(body: Body, context: RequestContext) -> list[Any]:
    """Rewrites Moonshot's fields and messages' own tools as vLLM's. Returns the messages."""
    messages = body.get("messages")
    if not isinstance(messages, list):
        raise invalid("messages", "must be a list")
    # The parser and the grammar know only the request's own list.
    if inline := _inline_tools(messages):
        body["tools"] = [*(body.get("tools") or ()), *inline]
        context.num_inline_tools = len(inline)
    check_declarations("tools", body.get("tools"))
    check_declarations("response_format", [body.get("response_format")])
    if is_partial(messages, "messages", context.ignored):
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    read_chat_thinking(body, context.ignored)
    return messages


def _inline_tools(messages: list[Any]) -> list[Any]:
    """A tool that a later message loads again, unchanged, counts once."""
    inline, known = [], set[bytes]()
    for index, message in enumerate(messages):
        if isinstance(message, dict) and (tools := message.get("tools")):
            if not isinstance(tools, list):
                raise invalid(f"messages[{index}].tools", "must be a list")
            texts = [orjson.dumps(tool, option=orjson.OPT_SORT_KEYS) for tool in tools]
            inline += [tool for tool, text in zip(tools, texts, strict=True) if text not in known]
            known.update(texts)
    return inline

"""Chat Completions: the fields that Baton adds to OpenAI's."""

from typing import Any

from gateway.body import Body
from gateway.context import RequestContext
from gateway.errors import invalid


def prepare_chat(body: Body, context: RequestContext) -> list[Any]:
    """Rewrites `thinking` and messages' own tools as standard fields. Returns the messages."""
    messages = body.get("messages")
    if not isinstance(messages, list):
        raise invalid("messages", "must be a list")
    inline = [tool for message in messages for tool in _declared_by(message)]
    if inline:  # the parser and the grammar know only the request's own list
        body["tools"] = [*(body.get("tools") or ()), *inline]
        context.num_inline_tools = len(inline)
    if (thinking := body.pop("thinking", None)) is not None:
        _read_thinking(thinking, body, context.ignored)
    return messages


def _read_thinking(thinking: Any, body: Body, ignored: set[str]) -> None:
    """Moonshot's field."""
    kind = thinking.get("type") if isinstance(thinking, dict) else None
    if kind not in ("enabled", "disabled"):
        raise invalid("thinking", 'must be {"type": "enabled"} or {"type": "disabled"}')
    options = body.get("chat_template_kwargs") or {}
    body["chat_template_kwargs"] = {"enable_thinking": kind == "enabled", **options}
    names = {"effort": "reasoning_effort", "budget_tokens": "thinking_token_budget"}
    for name in thinking.keys() - {"type"}:
        if name in names:
            body.setdefault(names[name], thinking[name])
        else:
            ignored.add(f"thinking.{name}")


def _declared_by(message: Any) -> list[Any]:
    tools = message.get("tools") if isinstance(message, dict) else None
    if tools and not isinstance(tools, list):
        raise invalid("messages", "a message's `tools` must be a list")
    return tools or []

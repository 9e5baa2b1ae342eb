"""Chat Completions: the fields that Baton adds to OpenAI's."""

from typing import Any

from gateway.apis.tools import check_strict
from gateway.body import Body
from gateway.context import RequestContext
from gateway.errors import invalid


def prepare_chat(body: Body, context: RequestContext) -> list[Any]:
    """Rewrites Moonshot's fields and messages' own tools as vLLM's. Returns the messages."""
    messages = body.get("messages")
    if not isinstance(messages, list):
        raise invalid("messages", "must be a list")
    inline = [tool for message in messages for tool in _declared_by(message)]
    if inline:  # the parser and the grammar know only the request's own list
        body["tools"] = [*(body.get("tools") or ()), *inline]
        context.num_inline_tools = len(inline)
    check_strict("tools", body.get("tools"))
    check_strict("response_format", [body.get("response_format")])
    if messages and isinstance(last := messages[-1], dict) and last.get("partial"):
        if last["partial"] is not True or last.get("role") != "assistant":
            problem = "must be true, and on an assistant message"
            raise invalid(f"messages[{len(messages) - 1}].partial", problem)
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    if any(isinstance(each, dict) and each.get("partial") for each in messages[:-1]):
        context.ignored.add("messages.partial")
    if (thinking := body.pop("thinking", None)) is not None:
        _read_thinking(thinking, body, context.ignored)
    return messages


def _read_thinking(thinking: Any, body: Body, ignored: set[str]) -> None:
    """Moonshot's field. Its `effort` wins over `reasoning_effort`."""
    kind = (thinking.get("type") or "enabled") if isinstance(thinking, dict) else None
    if kind not in ("enabled", "disabled"):
        raise invalid("thinking", 'must be an object whose `type` is "enabled" or "disabled"')
    given = {name: value for name, value in thinking.items() if value is not None}
    is_enabled = kind == "enabled"
    if "type" not in given and "effort" not in given and body.get("reasoning_effort") == "none":
        is_enabled = False
    options = body.get("chat_template_kwargs") or {}
    body["chat_template_kwargs"] = {"enable_thinking": is_enabled, **options}
    if body.get("reasoning_effort") == "none" and is_enabled:
        ignored.add("reasoning_effort")
        del body["reasoning_effort"]
    for name in given.keys() - {"type"}:
        if is_enabled and name == "effort":
            if body.get("reasoning_effort") not in (None, given[name]):
                ignored.add("reasoning_effort")
            body["reasoning_effort"] = given[name]
        elif is_enabled and name == "budget_tokens":
            body.setdefault("thinking_token_budget", given[name])
        elif (name, given[name]) != ("keep", "all"):  # K3 keeps all reasoning that is sent back
            ignored.add(f"thinking.{name}")


def _declared_by(message: Any) -> list[Any]:
    tools = message.get("tools") if isinstance(message, dict) else None
    if tools and not isinstance(tools, list):
        raise invalid("messages", "a message's `tools` must be a list")
    return tools or []

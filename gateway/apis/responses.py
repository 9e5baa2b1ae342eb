"""Responses: what a server that stores nothing and runs no tools can take."""

from typing import Any

from gateway.body import Body
from gateway.errors import invalid

NOT_STORED = "responses are not stored: send `store: false` and the whole conversation in `input`"

_STATEFUL_FIELDS = ("previous_response_id", "conversation", "store", "background")
_HARMONY_FIELDS = ("previous_input_messages", "enable_response_messages")
_CLIENT_TOOLS = ("function", "custom", "namespace", "tool_search")


def prepare_responses(body: Body, ignored: set[str]) -> None:
    """Rewrites `tools` and `input` in place, and names in `ignored` what it leaves out."""
    for name in _STATEFUL_FIELDS:
        if body.get(name):
            raise invalid(name, NOT_STORED)
    for name in _HARMONY_FIELDS:
        if body.get(name):
            raise invalid(name, "is not supported")
    choice = body.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") not in ("function", "custom"):
        raise invalid("tool_choice", "must be auto, none, required, or name one of `tools`")
    body["tools"] = _client_tools(body.get("tools") or [], ignored)
    body["store"] = False
    if isinstance(items := body.get("input"), list):
        body["input"] = [_read_item(item, ignored) for item in items]


def _client_tools(tools: Any, ignored: set[str]) -> list[Any]:
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise invalid("tools", "must be a list of objects")
    kept = []
    for tool in tools:
        kind, wanted = tool.get("type"), tool.get("format")
        if not isinstance(kind, str):
            raise invalid("tools", "each needs a `type`")
        if kind not in _CLIENT_TOOLS:
            # Codex offers `web_search` unasked, so a refusal would refuse Codex.
            ignored.add(f"tools.{kind}")
            continue
        if kind == "namespace":
            tool["tools"] = _client_tools(tool.get("tools"), ignored)
        elif isinstance(wanted, dict) and wanted.get("type") == "grammar":
            # The model reads the grammar, though it is not held to it.
            rule = f"The input must match this {wanted.get('syntax')} grammar:"
            lines = tool.get("description"), rule, wanted.get("definition")
            tool["description"] = "\n\n".join(map(str, filter(None, lines)))
            tool["format"] = {"type": "text"}
            ignored.add("tools.format")
        kept.append(tool)
    return kept


def _read_item(item: Any, ignored: set[str]) -> dict[str, Any]:
    """vLLM reads only the first part of a reasoning item or of an assistant's message."""
    if not isinstance(item, dict):
        raise invalid("input", "each item must be an object")
    kind = item.get("type", "message")
    if kind == "item_reference":
        raise invalid("input", NOT_STORED)
    if kind == "additional_tools":
        return {**item, "tools": _client_tools(item.get("tools"), ignored)}
    if kind == "reasoning":
        text = _joined(item.get("content") or item.get("summary"))
        if not text and item.get("encrypted_content"):
            ignored.add("encrypted_content")  # another server's: none is made here
        return {"type": kind, "id": "rs", "content": [{"type": "reasoning_text", "text": text}]}
    if kind == "message" and item.get("role") == "assistant":
        # Without its status, by which vLLM would continue a message that was cut short.
        return {"role": "assistant", "content": _joined(item.get("content"))}
    if kind == "custom_tool_call" and not {"call_id", "name"} <= item.keys():
        raise invalid("input", "a custom_tool_call needs `call_id` and `name`")
    return item


def _joined(parts: Any) -> str:
    if isinstance(parts, str):
        return parts
    try:
        return "".join(part["text"] if "text" in part else part["refusal"] for part in parts or ())
    except (TypeError, KeyError):
        raise invalid("input", "an assistant's message or reasoning may hold only text") from None

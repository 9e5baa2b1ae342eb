"""Responses: what a server that stores nothing and runs no tools can take."""

from typing import Any

import orjson

from gateway.apis.tools import check_strict
from gateway.body import Body
from gateway.conversation import notice
from gateway.errors import invalid

NOT_STORED = "responses are not stored: send `store: false` and the whole conversation in `input`"

_STATEFUL_FIELDS = ("previous_response_id", "conversation", "store", "background")
_HARMONY_FIELDS = ("previous_input_messages", "enable_response_messages")
_CLIENT_TOOLS = ("function", "custom", "namespace", "tool_search")
_VLLMS_ITEMS = ("tool_search_call", "tool_search_output")
_BOOKKEEPING = {"type", "id", "call_id", "status", "created_by"}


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
    if isinstance(text := body.get("text"), dict):
        check_strict("text.format", [text.get("format")])
    body["tools"] = _client_tools(body.get("tools") or [], ignored)
    body["store"] = False
    if isinstance(items := body.get("input"), list):
        body["input"] = [
            read
            for i, item in enumerate(items)
            for read in _read_item(item, f"input[{i}]", ignored)
        ]
    if isinstance(include := body.get("include"), list):
        body["include"] = [name for name in include if name == "message.output_text.logprobs"]
        if len(body["include"]) < len(include):
            ignored.add("include")


def _client_tools(tools: Any, ignored: set[str]) -> list[Any]:
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise invalid("tools", "must be a list of objects")
    check_strict("tools", tools)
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


def _read_item(item: Any, at: str, ignored: set[str]) -> list[dict[str, Any]]:
    """The item in forms that vLLM reads whole."""
    if not isinstance(item, dict):
        raise invalid(at, "must be an object")
    match kind := item.get("type") or "message":
        case "function_call_output" | "custom_tool_call_output":
            return [_result(item.get("call_id"), item.get("output"), at)]
        case "reasoning":
            text = _joined(item.get("content") or item.get("summary"), at, ignored)
            if not text and item.get("encrypted_content"):
                ignored.add("encrypted_content")  # another server's: none is made here
            parts = [{"type": "reasoning_text", "text": text}]
            return [{"type": kind, "id": "rs", "content": parts}]
        case "function_call" | "custom_tool_call":
            if not isinstance(item.get("name"), str):
                raise invalid(at, f"a {kind} needs a `name`")
            name = f"{item['namespace']}__{item['name']}" if item.get("namespace") else item["name"]
            custom = {"input": item.get("input") or ""} if kind == "custom_tool_call" else None
            return [_call(item.get("call_id"), name, custom or item.get("arguments"))]
        case "message" if item.get("role") == "assistant":
            # Without its status, by which vLLM would continue a message that was cut short.
            return [{"role": "assistant", "content": _joined(item.get("content"), at, ignored)}]
        case "message" if "role" in item:
            return [{**item, "status": None, "at": at}]
        case "item_reference":
            raise invalid(at, NOT_STORED)
        case "additional_tools":
            return [{**item, "tools": _client_tools(item.get("tools"), ignored)}]
    if kind == "message" or not isinstance(kind, str):
        raise invalid(at, "needs a `type` or a `role`")
    if kind in _VLLMS_ITEMS:
        return [item]
    ignored.add(f"input.{kind}")
    return _foreign_item(item, kind, at)


def _foreign_item(item: dict[str, Any], kind: str, at: str) -> list[dict[str, Any]]:
    """What K3's format can hold of an item that another server's tools or compaction left."""
    fields = {k: v for k, v in item.items() if k not in _BOOKKEEPING and v is not None}
    if kind.startswith("compaction"):
        return [{"role": "user", "content": [notice("earlier turns, compacted by another server")]}]
    if kind == "mcp_call":
        call = _call(item.get("id"), str(item.get("name")), item.get("arguments"))
        return [call, _result(item.get("id"), item.get("output") or item.get("error"), at)]
    if kind.endswith("_call") and "call_id" in item:  # the client ran it, and sends its output
        return [_call(item["call_id"], kind.removesuffix("_call"), fields)]
    if kind.endswith("_call_output"):
        output = item.get("output")
        if isinstance(output, dict) and output.get("type") == "computer_screenshot":
            output = [{**output, "type": "input_image"}]
        elif isinstance(output, list):
            output = orjson.dumps(output).decode()
        return [_result(item.get("call_id") or item.get("id"), output, at)]
    return []


def _call(call_id: Any, name: str, arguments: Any) -> dict[str, Any]:
    text = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
    return {"type": "function_call", "call_id": str(call_id or ""), "name": name, "arguments": text}


def _result(call_id: Any, output: Any, at: str) -> dict[str, Any]:
    return {"role": "tool", "tool_call_id": call_id, "content": output, "at": at}


def _joined(parts: Any, at: str, ignored: set[str]) -> str:
    """vLLM reads only the first part of a reasoning item or of an assistant's message."""
    if isinstance(parts, str):
        return parts
    texts = []
    try:
        for part in parts or ():
            if (text := part.get("text", part.get("refusal"))) is None:
                ignored.add(f"input.{part['type']}")
            else:
                texts.append(text)
        return "".join(texts)
    except (AttributeError, TypeError, KeyError):
        raise invalid(at, "its content must be text, or a list of parts") from None

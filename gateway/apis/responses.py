"""Responses: what a server that stores nothing and runs no tools can take."""

from typing import Any

from gateway.apis.checks import is_partial
from gateway.apis.response_items import NOT_STORED, ItemsReader
from gateway.apis.thinking import read_responses_thinking
from gateway.apis.tools import check_declarations
from gateway.body import Body
from gateway.conversation import Message
from gateway.errors import invalid

__all__ = ["NOT_STORED", "prepare_responses"]

_STATEFUL_FIELDS = ("previous_response_id", "conversation", "store", "background")
_HARMONY_FIELDS = ("previous_input_messages", "enable_response_messages")
_CLIENT_TOOLS = ("function", "custom", "namespace", "tool_search")
_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")


def prepare_responses(body: Body, ignored: set[str]) -> list[Message] | None:
    """Rewrites `body`, and names in `ignored` what it leaves out.

    Where `input` is a list, it returns its messages, and leaves only the items that declare tools.
    """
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
        check_declarations("text.format", [text.get("format")])
    body["tools"] = _client_tools(body.get("tools") or [], ignored)
    body["store"] = False
    read_responses_thinking(body, ignored)
    if isinstance(include := body.get("include"), list):
        body["include"] = [name for name in include if name == "message.output_text.logprobs"]
        if len(body["include"]) < len(include):
            ignored.add("include")
    if not isinstance(items := body.get("input"), list):
        return None
    reader, body["input"] = ItemsReader(ignored), []
    for index, item in enumerate(items):
        reader.read(item, f"input[{index}]")
        if item.get("type") in _ITEMS_WITH_TOOLS:
            item["tools"] = _client_tools(item.get("tools") or [], ignored)
            body["input"].append(item)
    if is_partial(items, "input", ignored) and reader.messages:
        reader.messages[-1]["status"] = "incomplete"  # by which vLLM continues it
    return reader.messages


def _client_tools(tools: Any, ignored: set[str]) -> list[Any]:
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise invalid("tools", "must be a list of objects")
    check_declarations("tools", tools)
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

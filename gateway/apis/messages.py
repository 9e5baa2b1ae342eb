"""Anthropic's messages as Chat Completions' messages."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import orjson
from pydantic_core import from_json

from gateway.conversation import Message, as_result, is_part, notice, without_billing_line
from gateway.errors import invalid

Part = dict[str, Any]

_RESULTS = ("tool_result", "mcp_tool_result")
_TOOL_CHANGES = ("tool_addition", "tool_removal")


class MessagesReader:
    """Reads one request's messages, and names in `ignored` what it leaves out.

    A message that loads tools is followed by a system message with their names in `loads`.
    """

    def __init__(self, ignored: set[str], takes_images_in_results: bool) -> None:
        self._ignored, self._takes_images_in_results = ignored, takes_images_in_results
        self._loaded: list[str] = []

    def read(self, given: Any, at: str) -> list[Message]:
        """Raises ApiError."""
        if not isinstance(given, dict) or given.get("role") not in ("user", "assistant", "system"):
            raise invalid(at, "must be an object whose `role` is user, assistant or system")
        role, content = given["role"], given.get("content") or ""
        if isinstance(content, str):
            messages = [{"role": role, "content": content, "at": at}]
        else:
            messages = self._read_blocks(role, _blocks(content, f"{at}.content"), at)
        if role == "system" and not any(m["content"] for m in messages):
            messages = []
        if self._loaded:
            messages.append({"role": "system", "content": "", "loads": self._loaded})
            self._loaded = []
        return messages

    def _read_blocks(self, role: str, blocks: list[Part], at: str) -> list[Message]:
        if role != "assistant":
            return self._read_run(role, enumerate(blocks), at)
        # A server that ran a tool has put its result in the middle of the answer.
        runs = groupby(enumerate(blocks), key=lambda pair: pair[1]["type"] in _RESULTS)
        roles = {True: "user", False: role}
        return [
            each for is_result, run in runs for each in self._read_run(roles[is_result], run, at)
        ]

    def _read_run(self, role: str, blocks: Iterable[tuple[int, Part]], at: str) -> list[Message]:
        results, parts, calls, reasoning = [], [], [], ""
        for index, block in blocks:
            kind, here = block["type"], f"{at}.content[{index}]"
            if kind in ("thinking", "tool_use") and role != "assistant":
                raise invalid(here, f"a {kind} block belongs to the assistant")
            if kind == "thinking":
                reasoning += _string(block, "thinking", here)
            elif kind in ("tool_use", "mcp_tool_use") and role == "assistant":
                function = {"name": _string(block, "name", here), "arguments": block.get("input")}
                calls.append({"id": _string(block, "id", here), "function": function})
            elif kind in _RESULTS and role == "user":
                results.append(self._result(block, here))
            elif kind in _TOOL_CHANGES:
                if role != "system":
                    raise invalid(here, f"a {kind} block belongs in a system message")
                if kind == "tool_addition":  # vLLM has checked it
                    self._loaded.append(block["tool"].get("definition", block["tool"])["name"])
            else:
                parts += self._parts(block, here)
        if role == "system":
            if any(part["type"] != "text" for part in parts):
                raise invalid(at, "a system message takes only text")
            text = "".join(without_billing_line(part["text"]) for part in parts)
            return [{"role": role, "content": text, "at": at}]
        if not self._takes_images_in_results:
            for result in (each for each in reversed(results) if isinstance(each["content"], list)):
                parts[:0] = [part for part in result["content"] if part["type"] == "image_url"]
                result["content"] = [p for p in result["content"] if p["type"] != "image_url"]
        for result in results:
            result["content"] = _simplest(result["content"])
        if results and not parts:
            return results
        own = {"role": role, "content": _simplest(parts), "at": at}
        return [*results, own | {"reasoning": reasoning, "tool_calls": calls}]

    def _result(self, block: Part, at: str) -> Message:
        if block.get("is_error"):
            self._ignored.add("is_error")
        content, parts = as_result(block.get("content")), list[Part]()
        call_id = _string(block, "tool_use_id", at)
        if isinstance(content, str):
            return {"role": "tool", "tool_call_id": call_id, "content": content, "at": at}
        for item in _blocks(content, f"{at}.content"):
            if item["type"] == "tool_reference":
                name = _string(item, "tool_name" if "tool_name" in item else "name", at)
                self._loaded.append(name)
                item = _text(name)
            for part in self._parts(item, at):
                if parts and part["type"] == parts[-1]["type"] == "text":
                    parts[-1] = _text(f"{parts[-1]['text']}\n{part['text']}")
                else:
                    parts.append(part)
        return {"role": "tool", "tool_call_id": call_id, "content": parts, "at": at}

    def _parts(self, block: Part, at: str) -> list[Part]:
        match block["type"]:
            case "text":
                text = _string(block, "text", at)
                return [_text(text)] if text else []
            case "image" if isinstance(block.get("data"), str):  # as an MCP server returned it
                source = {"media_type": block.get("mimeType"), "data": block["data"]}
                return [{"type": "image_url", "image_url": {"url": _url(source, at)}}]
            case "resource" if (
                isinstance(block.get("resource"), dict) and "text" in block["resource"]
            ):
                return self._titled(block["resource"], ("uri",), block["resource"]["text"], at)
            case "image" | "document" if not isinstance(block.get("source"), dict):
                raise invalid(at, "needs a `source`")
            case "image" if block["source"].get("type") != "file":
                return [{"type": "image_url", "image_url": {"url": _url(block["source"], at)}}]
            case "document":
                return self._document(block, at)
            case "search_result":
                return self._titled(block, ("title", "source"), block.get("content"), at)
            case "compaction" | "tool_result" if block.get("content"):
                return self._titled(block, (), block["content"], at)
            case "image":
                self._ignored.add("image.file_id")
                return [notice("an image stored on another server")]
        # Another server's own tools and their results, or reasoning that only it can read.
        self._ignored.add(block["type"])
        return []

    def _document(self, block: Part, at: str) -> list[Part]:
        source = block["source"]
        if isinstance(block.get("citations"), dict) and block["citations"].get("enabled"):
            self._ignored.add("document.citations")
        match source.get("type"):
            case "text":
                content: Any = _string(source, "data", at)
            case "content":
                content = source.get("content")
            case kind:
                file = {"file_data": _url(source, at)} if kind == "base64" else {}
                heading = self._titled(block, ("title", "context"), "", at)
                return [*heading, {"type": "document", **file}]
        return self._titled(block, ("title", "context"), content, at)

    def _titled(self, block: Part, names: tuple[str, ...], content: Any, at: str) -> list[Part]:
        heading = "".join(f"{block[name]}\n" for name in names if block.get(name))
        if isinstance(content, str):
            return [_text(heading + content)] if heading or content else []
        parts = (part for item in _blocks(content, at) for part in self._parts(item, at))
        return [*([_text(heading)] if heading else ()), *parts]


def tool_changes(messages: list[Any]) -> list[Part]:
    """The blocks of system messages that add or remove a tool."""
    systems = (m for m in messages if isinstance(m, dict) and m.get("role") == "system")
    blocks = (b for m in systems if isinstance(m.get("content"), list) for b in m["content"])
    return [
        block for block in blocks if isinstance(block, dict) and block.get("type") in _TOOL_CHANGES
    ]


def known_changes(tools: Any, messages: list[Any], ignored: set[str]) -> list[Message]:
    """`tool_changes` as one message, without those that name a tool which is no longer offered."""
    names, kept = [tool.get("name") for tool in tools or () if isinstance(tool, dict)], []
    for block in tool_changes(messages):
        match block.get("tool"):
            case {"definition": {"name": name}}:
                names.append(name)
            case {"name": str(name)} if name not in names:
                ignored.add(block["type"])
                continue
        kept.append(block)
    return [{"role": "system", "content": kept}] if kept else []


def as_object(arguments: str) -> str:
    """`input` must be an object even if the call was cut off: it keeps the finished arguments."""
    try:
        parsed = from_json(arguments, allow_partial=True)
    except ValueError:
        parsed = None
    return orjson.dumps(parsed if isinstance(parsed, dict) else {}).decode()


def _blocks(content: Any, at: str) -> list[Part]:
    if isinstance(content, list):
        blocks = [_text(block) if isinstance(block, str) else block for block in content]
        if all(map(is_part, blocks)):
            return blocks
    raise invalid(at, "must be a string, or a list of blocks that each have a `type`")


def _url(source: Part, at: str) -> str:
    if source.get("type") == "url":
        return _string(source, "url", at)
    return f"data:{source.get('media_type', 'image/jpeg')};base64,{_string(source, 'data', at)}"


def _string(block: Part, key: str, at: str) -> str:
    if not isinstance(value := block.get(key) or "", str):
        raise invalid(f"{at}.{key}", "must be a string")
    return value


def _text(text: str) -> Part:
    return {"type": "text", "text": text}


def _simplest(parts: str | list[Part]) -> str | list[Part]:
    if isinstance(parts, list) and len(parts) == 1 and parts[0]["type"] == "text":
        return str(parts[0]["text"])
    return parts

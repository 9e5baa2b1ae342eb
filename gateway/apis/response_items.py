"""Responses' input items as Chat Completions' messages."""

from typing import Any

import orjson

from gateway.conversation import Message, notice
from gateway.errors import invalid

Item = dict[str, Any]

NOT_STORED = "responses are not stored: send `store: false` and the whole conversation in `input`"

_BOOKKEEPING = {"type", "id", "call_id", "status", "created_by"}
# vLLM would rebuild an `assistant` message without its reasoning and its calls.
_ASSISTANT = "model"


class ItemsReader:
    """Reads one request's items into `messages`, and names in `ignored` what it leaves out.

    An answer's reasoning, text and calls are items of their own, and one message. The output of
    a tool search stays an item, which vLLM renders.
    """

    def __init__(self, ignored: set[str]) -> None:
        self._ignored = ignored
        self.messages: list[Message] = []

    def read(self, item: Any, at: str) -> None:
        """Raises ApiError."""
        if not isinstance(item, dict):
            raise invalid(at, "must be an object")
        match kind := item.get("type") or "message":
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(item.get("call_id"), item.get("output"), at)
            case "reasoning":
                text = self._joined(item.get("content") or item.get("summary"), at)
                if not text and item.get("encrypted_content"):
                    self._ignored.add("encrypted_content")  # another server's: none is made here
                self._answer(at, "reasoning")["reasoning"] = text
            case "function_call" | "custom_tool_call":
                if not isinstance(name := item.get("name"), str):
                    raise invalid(at, f"a {kind} needs a `name`")
                name = f"{item['namespace']}__{name}" if item.get("namespace") else name
                custom = {"input": item.get("input") or ""} if kind == "custom_tool_call" else None
                self._add_call(item.get("call_id"), name, custom or item.get("arguments"), at)
            case "message" if item.get("role") == "assistant":
                answer = self._answer(at, "content")
                answer["content"] = self._joined(item.get("content"), at)
                if isinstance(calls := item.get("tool_calls"), list):  # as in Chat Completions
                    answer.setdefault("tool_calls", []).extend(calls)
            case "message" if "role" in item:
                # Without its status, by which vLLM would continue a message that was cut short.
                self.messages.append({**item, "status": None, "at": at})
            case "tool_search_call":
                call_id = item.get("call_id") or item.get("id")
                self._add_call(call_id, "tool_search", item.get("arguments"), at)
            case "tool_search_output":
                self.messages.append(item)
            case "item_reference":
                raise invalid(at, NOT_STORED)
            case str() if kind != "message":
                if kind != "additional_tools":
                    self._ignored.add(f"input.{kind}")
                    self._read_foreign(item, kind, at)
            case _:
                raise invalid(at, "needs a `type` or a `role`")

    def _read_foreign(self, item: Item, kind: str, at: str) -> None:
        """What K3's format can hold of an item that another server's tools or compaction left."""
        if kind.startswith("compaction"):
            content = [notice("earlier turns, compacted by another server")]
            self.messages.append({"role": "user", "content": content})
        elif kind == "mcp_call":
            self._add_call(item.get("id"), str(item.get("name")), item.get("arguments"), at)
            self._add_result(item.get("id"), item.get("output") or item.get("error"), at)
        elif kind.endswith("_call") and "call_id" in item:  # the client ran it
            fields = {k: v for k, v in item.items() if k not in _BOOKKEEPING and v is not None}
            self._add_call(item["call_id"], kind.removesuffix("_call"), fields, at)
        elif kind.endswith("_call_output"):
            output = item.get("output")
            if isinstance(output, dict) and output.get("type") == "computer_screenshot":
                output = [{**output, "type": "input_image"}]
            elif isinstance(output, list):
                output = orjson.dumps(output).decode()
            self._add_result(item.get("call_id") or item.get("id"), output, at)
        elif kind.endswith("_message") and (text := self._joined(item.get("content"), at)):
            self.messages.append({"role": "user", "content": text})  # from another agent

    def _answer(self, at: str, lacking: str = "") -> Message:
        """The assistant's message that the next item belongs to."""
        last = self.messages[-1] if self.messages else {}
        if last.get("role") != _ASSISTANT or lacking in last:
            self.messages.append(last := {"role": _ASSISTANT, "at": at})
        return last

    def _add_call(self, call_id: Any, name: str, arguments: Any, at: str) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._answer(at).setdefault("tool_calls", []).append(call)

    def _add_result(self, call_id: Any, output: Any, at: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": output, "at": at})

    def _joined(self, parts: Any, at: str) -> str:
        if isinstance(parts, str):
            return parts
        texts = []
        try:
            for part in parts or ():
                text = part if isinstance(part, str) else part.get("text", part.get("refusal"))
                if text is None:
                    self._ignored.add(f"input.{part['type']}")
                else:
                    texts.append(text)
            return "".join(texts)
        except (AttributeError, TypeError, KeyError):
            raise invalid(at, "its content must be text, or a list of parts") from None

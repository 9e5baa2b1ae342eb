"""`/v1/responses`, without stored state."""

from typing import Any

from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

from gateway.apis.call import Call, check_schemas, server_event
from gateway.body import Body
from gateway.errors import ApiError, invalid

NOT_STORED = "responses are not stored: send `store: false` and the whole conversation in `input`"

_STATEFUL_FIELDS = ("previous_response_id", "conversation", "store", "background")
_HARMONY_FIELDS = ("previous_input_messages", "enable_response_messages")
_CLIENT_TOOLS = ("function", "custom", "namespace", "tool_search")
_ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_call", "tool_search_output")


class Responses(Call):
    _num_events = 0
    _opening: Any = None

    def read(self, body: Body) -> Any:
        for name in _STATEFUL_FIELDS:
            if body.get(name):
                raise invalid(name, NOT_STORED)
        for name in _HARMONY_FIELDS:
            if body.get(name):
                raise invalid(name, "is not supported")
        choice = body.get("tool_choice")
        if isinstance(choice, dict) and choice.get("type") not in ("function", "custom"):
            raise invalid("tool_choice", "must be auto, none, required, or name one of `tools`")
        body["tools"] = self._client_tools(body.get("tools") or [])
        body["store"] = False
        body.setdefault("request_id", f"resp_{self.request_id}")
        items = body.get("input")
        if isinstance(items, list):
            items = [self._read_item(item) for item in items]
            # The rest skip vLLM's union of forty types: `read_conversation` checks what they hold.
            body["input"] = [item for item in items if item.get("type") in _ITEMS_WITH_TOOLS]
        request = self.validate(ResponsesRequest, body)
        if isinstance(items, list):
            kept = [item for item in items if item.get("type") != "additional_tools"]
            request.input = ResponsesRequest.input_item_parsing({"input": kept})["input"]
        self.check_count("tools", len(request.tools), "tools")
        check_schemas("tools", (getattr(tool, "parameters", None) for tool in request.tools))
        if wanted := request.text and request.text.format:
            schema = getattr(wanted, "schema_", None)
            check_schemas("text.format", [schema])
            self.context.response_format = {"type": wanted.type, "json_schema": {"schema": schema}}
        if request.reasoning and request.reasoning.summary:
            self.context.ignored.add("reasoning.summary")
        return request

    def _client_tools(self, tools: Any) -> list[Any]:
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise invalid("tools", "must be a list of objects")
        kept = []
        for tool in tools:
            kind, wanted = tool.get("type"), tool.get("format")
            if not isinstance(kind, str):
                raise invalid("tools", "each needs a `type`")
            if kind not in _CLIENT_TOOLS:
                # Codex offers `web_search` unasked, so a refusal would refuse Codex.
                self.context.ignored.add(f"tools.{kind}")
                continue
            if kind == "namespace":
                tool["tools"] = self._client_tools(tool.get("tools"))
            elif isinstance(wanted, dict) and wanted.get("type") == "grammar":
                # The model reads the grammar, though it is not held to it.
                rule = f"The input must match this {wanted.get('syntax')} grammar:"
                lines = tool.get("description"), rule, wanted.get("definition")
                tool["description"] = "\n\n".join(map(str, filter(None, lines)))
                tool["format"] = {"type": "text"}
                self.context.ignored.add("tools.format")
            kept.append(tool)
        return kept

    def _read_item(self, item: Any) -> dict[str, Any]:
        """vLLM reads only the first part of a reasoning item or of an assistant's message."""
        if not isinstance(item, dict):
            raise invalid("input", "each item must be an object")
        kind = item.get("type", "message")
        if kind == "item_reference":
            raise invalid("input", NOT_STORED)
        if kind == "additional_tools":
            return {**item, "tools": self._client_tools(item.get("tools"))}
        if kind == "reasoning":
            text = _joined(item.get("content") or item.get("summary"))
            if not text and item.get("encrypted_content"):
                self.context.ignored.add("encrypted_content")  # another server's: none is made here
            return {"type": kind, "id": "rs", "content": [{"type": "reasoning_text", "text": text}]}
        if kind == "message" and item.get("role") == "assistant":
            # Without its status, by which vLLM would continue a message that was cut short.
            return {"role": "assistant", "content": _joined(item.get("content"))}
        if kind == "custom_tool_call" and not {"call_id", "name"} <= item.keys():
            raise invalid("input", "a custom_tool_call needs `call_id` and `name`")
        return item

    async def run(self) -> Any:
        return await self.handlers.openai_serving_responses.create_responses(self.request)

    def dump(self, answer: Any) -> Any:
        return answer.model_dump(mode="json", by_alias=True)

    def frame(self, event: Any) -> str:
        if event.type == "response.in_progress":
            self._opening = event
        event.sequence_number = self._next_number()
        return f"event: {event.type}\ndata: {event.model_dump_json(by_alias=True)}\n\n"

    def heartbeat(self) -> str:
        """An event, since Codex's idle timer does not count comments."""
        return self.frame(self._opening) if self._opening else ""

    def frame_failure(self, error: ApiError) -> str:
        codes = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
        problem = {"code": codes.get(error.status, "server_error"), "message": error.message}
        response = {**self.dump(self._opening.response), "status": "failed", "error": problem}
        event = {"type": "response.failed", "sequence_number": self._next_number()}
        return server_event({**event, "response": response}, is_named=True)

    def _next_number(self) -> int:
        self._num_events += 1
        return self._num_events - 1


def _joined(parts: Any) -> str:
    if isinstance(parts, str):
        return parts
    try:
        return "".join(part["text"] if "text" in part else part["refusal"] for part in parts or ())
    except (TypeError, KeyError):
        raise invalid("input", "an assistant's message or reasoning may hold only text") from None

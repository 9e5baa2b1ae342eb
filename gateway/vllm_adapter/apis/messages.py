"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

from typing import Any

import orjson
from pydantic_core import from_json
from vllm.entrypoints.anthropic.protocol import (
    AnthropicCountTokensRequest,
    AnthropicCountTokensResponse,
    AnthropicMessagesRequest,
)
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from gateway.apis.checks import check_schemas
from gateway.body import Body
from gateway.conversation import without_billing_line
from gateway.errors import ApiError, invalid
from gateway.frontend import server_event
from gateway.vllm_adapter.apis.call import HandlerCall
from gateway.vllm_adapter.apis.late_tools import declare_in_place, names_loaded_by

# vLLM's extensions to Chat Completions that mean the same here.
_EXTENSIONS = ("seed", "ignore_eos", "logit_bias", "structured_outputs", "priority")
_RESULT_BLOCKS = ("text", "image", "tool_reference")


class _MessagesConverter(AnthropicServingMessages):
    @classmethod
    def _build_base_request(cls, request: Any, messages: list[Any]) -> Any:
        converted = super()._build_base_request(request, [])
        converted.messages = messages  # `read_conversation` checks them
        return converted

    @classmethod
    def _convert_messages(cls, messages: list[Any], converted: list[Any], **options: Any) -> None:
        for message in messages:
            own: list[Any] = []
            super()._convert_messages([message], own, **options)
            # A result's image becomes a user message, which must not part it from the next result.
            converted += sorted(own, key=lambda each: each["role"] != "tool")
            if names := list(names_loaded_by(message)):
                converted.append({"role": "system", "content": "", "loads": names})


class MessagesCall(HandlerCall):
    model: Any = AnthropicMessagesRequest
    _has_started = False

    def read(self, body: Body) -> Any:
        extensions = {name: body.pop(name) for name in _EXTENSIONS if name in body}
        given = self.validate(self.model, body)
        self._check_blocks(given)
        if body.get("metadata"):
            self.context.ignored.add("metadata")
        handler, is_k3 = self.handlers.anthropic_serving_messages, self.serving.is_k3
        # K3 reads a system message wherever it stands, so a new reminder changes nothing earlier.
        merges = handler._merge_inline_system and not is_k3
        request = _MessagesConverter.to_chat_completion_request(given, merge_inline_system=merges)
        request.request_id = self.request_id
        if extensions:
            checked = ChatCompletionRequest.model_validate({"messages": [], **extensions})
            for name in extensions:
                setattr(request, name, getattr(checked, name))
        if given.thinking is None and request.reasoning_effort is None:
            request.reasoning_effort = "none"  # in this API, thinking is off unless asked for
        if given.messages and given.messages[-1].role == "assistant":
            request.add_generation_prompt, request.continue_final_message = False, True
        self._check_tools(request)
        if is_k3:
            early = {tool.name for tool in given.tools or () if not tool.defer_loading}
            self.context.num_inline_tools = declare_in_place(request, early)
        return request

    def _check_tools(self, request: Any) -> None:
        self.check_tools(request.tools)
        if request.response_format:
            check_schemas("output_config", [request.response_format.json_schema.json_schema])
        names, choice = [tool.function.name for tool in request.tools or ()], request.tool_choice
        if choice in (None, "auto", "none"):
            request.tool_choice = choice if names else "none"
        elif not names or (choice != "required" and choice.function.name not in names):
            raise invalid("tool_choice", "asks for a tool that is not in `tools`")

    def _check_blocks(self, given: Any) -> None:
        """Refuses or names whatever vLLM's conversion would drop."""
        contents = [("system", given.system), *((m.role, m.content) for m in given.messages)]
        for role, content in contents:
            for block in content if isinstance(content, list) else ():
                if role == "system" and block.type == "text":
                    block.text = without_billing_line(block.text or "")
                elif role == "system" and block.type not in ("tool_addition", "tool_removal"):
                    raise invalid("system", f"takes only text, not a {block.type} block")
                elif role == "user" and block.type in ("thinking", "tool_use"):
                    raise invalid("messages", f"a {block.type} block belongs to the assistant")
                elif block.type in ("redacted_thinking", "tool_reference"):
                    self.context.ignored.add(block.type)
                elif block.type == "image" and not block.source:
                    raise invalid("messages", "an image block needs a `source`")
                if block.is_error:
                    self.context.ignored.add("is_error")
                for item in block.content if isinstance(block.content, list) else ():
                    if item.get("type") not in _RESULT_BLOCKS:
                        raise invalid("messages", "a tool_result may hold only text and images")

    async def handle(self) -> Any:
        return await self.handlers.anthropic_serving_messages.create_chat_completion(self.request)

    def dump(self, answer: Any) -> Any:
        for call in answer.choices[0].message.tool_calls:
            call.function.arguments = _as_object(call.function.arguments)
        message = self.handlers.anthropic_serving_messages.messages_full_converter(answer)
        return {"stop_sequence": None} | message.model_dump(exclude_none=True)

    def frame(self, event: str) -> str:
        is_repeat = self._has_started and event.startswith("event: message_start")
        self._has_started = True
        return "" if is_repeat else event

    def heartbeat(self) -> str:
        ping = server_event({"type": "ping"}, is_named=True)
        if self._has_started:
            return ping
        self._has_started = True
        message = {
            "id": f"chatcmpl-{self.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.handlers.openai_serving_models.model_name(),
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},  # `message_delta` has the counts
        }
        return server_event({"type": "message_start", "message": message}, is_named=True) + ping

    def frame_failure(self, error: ApiError) -> str:
        return server_event(error.for_anthropic(), is_named=True)


class CountTokensCall(MessagesCall):
    model = AnthropicCountTokensRequest

    async def handle(self) -> Any:
        handler = self.handlers.anthropic_serving_messages
        result = await handler.render_chat_request(self.request, enforce_max_tokenize_tokens=True)
        if isinstance(result, ErrorResponse):
            return result
        return AnthropicCountTokensResponse(input_tokens=len(result[1][0]["prompt_token_ids"]))

    def dump(self, answer: Any) -> Any:
        return answer.model_dump(exclude_none=True)


def _as_object(arguments: str) -> str:
    """`input` must be an object even if the call was cut off: it keeps the finished arguments."""
    try:
        parsed = from_json(arguments, allow_partial=True)
    except ValueError:
        parsed = None
    return orjson.dumps(parsed if isinstance(parsed, dict) else {}).decode()

"""Anthropic's `/v1/messages` and `/v1/messages/count_tokens`."""

from typing import Any

import orjson
from vllm.entrypoints.anthropic.protocol import (
    AnthropicCountTokensRequest,
    AnthropicCountTokensResponse,
    AnthropicMessagesRequest,
)
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse

from gateway.apis.messages import MessagesReader, as_object, known_changes, tool_changes
from gateway.apis.thinking import read_messages_thinking
from gateway.apis.tools import check_declarations
from gateway.body import Body
from gateway.conversation import Message
from gateway.errors import ApiError, invalid
from gateway.frontend import server_event
from gateway.vllm_adapter.apis.call import HandlerCall
from gateway.vllm_adapter.apis.late_tools import declare_in_place

# vLLM's extensions to Chat Completions that mean the same here.
_EXTENSIONS = ("seed", "ignore_eos", "logit_bias", "structured_outputs", "priority")


class MessagesCall(HandlerCall):
    model: Any = AnthropicMessagesRequest
    _has_started = False

    def read(self, body: Body) -> Any:
        extensions = {name: body.pop(name) for name in _EXTENSIONS if name in body}
        check_declarations("tools", body.get("tools"))
        read_messages_thinking(body, self.context.ignored)
        if not isinstance(messages := body.get("messages"), list):
            raise invalid("messages", "must be a list")
        # vLLM gets only the changes to the tools: its conversion drops what it does not know.
        changes = known_changes(body.get("tools"), messages, self.context.ignored)
        given = self.validate(self.model, body | {"messages": changes, "system": None})
        if body.get("metadata"):
            self.context.ignored.add("metadata")
        is_k3 = self.serving.is_k3
        request = AnthropicServingMessages.to_chat_completion_request(given)
        request.messages = self._read_messages(body.get("system"), messages)
        request.request_id = self.request_id
        if extensions:
            checked = ChatCompletionRequest.model_validate({"messages": [], **extensions})
            for name in extensions:
                setattr(request, name, getattr(checked, name))
        if given.thinking is None and request.reasoning_effort is None:
            request.reasoning_effort = "none"  # in this API, thinking is off unless asked for
        if messages and messages[-1]["role"] == "assistant":
            request.add_generation_prompt, request.continue_final_message = False, True
        self._check_tools(request)
        if is_k3:
            early = {tool.name for tool in given.tools or () if not tool.defer_loading}
            self.context.num_inline_tools = declare_in_place(request, early)
        return request

    def _check_tools(self, request: Any) -> None:
        if request.response_format:
            self.read_format("output_config", request.response_format.json_schema.json_schema)
        names, choice = [tool.function.name for tool in request.tools or ()], request.tool_choice
        if choice in (None, "auto", "none"):
            request.tool_choice = choice if names else "none"
        elif not names or (choice != "required" and choice.function.name not in names):
            raise invalid("tool_choice", "asks for a tool that is not in `tools`")
        self.read_tools(request)

    def _read_messages(self, system: Any, given: list[Any]) -> list[Message]:
        is_k3 = self.serving.is_k3
        reader = MessagesReader(self.context.ignored, takes_images_in_results=is_k3)
        if tool_changes([{"role": "system", "content": system}]):
            raise invalid("system", "takes only text")
        messages = reader.read({"role": "system", "content": system}, "system")
        for index, message in enumerate(given):
            messages += reader.read(message, f"messages[{index}]")
        if is_k3:  # it reads a system message in place, so a reminder changes nothing earlier
            return messages
        messages = [message for message in messages if "loads" not in message]
        if not self.handlers.anthropic_serving_messages._merge_inline_system:
            return messages
        text = "".join(each["content"] for each in messages if each["role"] == "system")
        others = [message for message in messages if message["role"] != "system"]
        return [{"role": "system", "content": text}, *others] if text else others

    async def handle(self) -> Any:
        return await self.handlers.anthropic_serving_messages.create_chat_completion(self.request)

    def dump(self, answer: Any) -> Any:
        for call in answer.choices[0].message.tool_calls:
            call.function.arguments = as_object(call.function.arguments)
        message = self.handlers.anthropic_serving_messages.messages_full_converter(answer)
        return {"stop_sequence": None} | message.model_dump(exclude_none=True)

    def frame(self, event: str) -> str:
        is_repeat = self._has_started and event.startswith("event: message_start")
        self._has_started = True
        if event.startswith("event: content_block_start"):
            data = orjson.loads(event.partition("data: ")[2])
            if data["content_block"]["type"] == "thinking":  # the SDK's type requires it
                data["content_block"]["signature"] = ""
            return server_event(data, is_named=True)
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
            # How much of it was cached is not known yet. `message_delta` says.
            "usage": {"input_tokens": self.context.num_rendered_tokens, "output_tokens": 0},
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

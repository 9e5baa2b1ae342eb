"""`/v1/completions`, `/v1/chat/completions`, `/tokenize` and `/detokenize`."""

import time
from typing import Any

import orjson
from vllm.entrypoints.openai.chat_completion.protocol import (
    ChatCompletionRequest,
    ChatCompletionResponse,
)
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.tokenize import protocol as tokenize

from gateway.apis.call import Call, check_schemas, server_event
from gateway.body import Body
from gateway.errors import invalid
from gateway.token_ids import packed_ids


class Completion(Call):
    def read(self, body: Body) -> Any:
        # vLLM's union would try a list of token ids as each kind of prompt.
        token_ids = body["prompt"] if packed_ids(body.get("prompt")) else None
        fields = {"request_id": self.request_id, **body, **({"prompt": [0]} if token_ids else {})}
        request = self.validate(CompletionRequest, fields)
        request.prompt = token_ids or request.prompt
        prompt = request.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        self.check_count("n", request.n * (len(prompt) if is_batch else 1), "choices")
        _check_output_schemas(request)
        return request

    async def run(self) -> Any:
        return await self.handlers.openai_serving_completion.create_completion(self.request)


class Chat(Call):
    def read(self, body: Body) -> Any:
        request = self.read_chat(ChatCompletionRequest, {"request_id": self.request_id, **body})
        self.context.num_choices = request.n or 1
        self.check_count("n", self.context.num_choices, "choices")
        _check_output_schemas(request)
        return request

    def read_chat(self, model: Any, body: Body) -> Any:
        messages = body.get("messages")
        if not isinstance(messages, list):
            raise invalid("messages", "must be a list")
        inline = [tool for message in messages for tool in _declared_by(message)]
        if inline:  # the parser and the grammar know only the request's own list
            body["tools"] = [*(body.get("tools") or ()), *inline]
            self.context.num_inline_tools = len(inline)
        if (thinking := body.pop("thinking", None)) is not None:
            self._read_thinking(thinking, body)
        # `read_conversation` checks the messages, at a fraction of the cost of vLLM's unions.
        request = self.validate(model, {**body, "messages": []})
        request.messages = messages
        self.check_tools(request.tools)
        return request

    def _read_thinking(self, thinking: Any, body: Body) -> None:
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
                self.context.ignored.add(f"thinking.{name}")

    async def run(self) -> Any:
        return await self.handlers.openai_serving_chat.create_chat_completion(self.request)

    def dump(self, answer: ChatCompletionResponse) -> Any:
        dumped = answer.model_dump()
        for choice in dumped["choices"]:
            choice["message"]["reasoning_content"] = choice["message"]["reasoning"]
        return dumped

    def frame(self, event: str) -> str:
        if '"reasoning":' not in event:  # as a key: in a string, its quotes would be escaped
            return event
        chunk = orjson.loads(event.removeprefix("data: "))
        for choice in chunk["choices"]:
            choice["delta"]["reasoning_content"] = choice["delta"].get("reasoning")
        return server_event(chunk)

    def heartbeat(self) -> str:
        """A chunk, since the SDKs drop comments before an agent's idle timer sees them."""
        chunk = {
            "id": f"chatcmpl-{self.request.request_id}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": self.handlers.openai_serving_models.model_name(),
            "choices": [{"index": 0, "delta": {}, "logprobs": None, "finish_reason": None}],
        }
        return server_event(chunk)


class Tokenize(Chat):
    def read(self, body: Body) -> Any:
        if "messages" in body:
            return self.read_chat(tokenize.TokenizeChatRequest, body)
        return self.validate(tokenize.TokenizeCompletionRequest, body)

    async def run(self) -> Any:
        return await self.handlers.serving_tokenization.create_tokenize(self.request, None)

    def dump(self, answer: Any) -> Any:
        return answer.model_dump()


class Detokenize(Call):
    def read(self, body: Body) -> Any:
        request = self.validate(tokenize.DetokenizeRequest, body)
        self.frontend.engine.renderer.validate_token_ids(request.tokens, parameter="tokens")
        return request

    async def run(self) -> Any:
        return await self.handlers.serving_tokenization.create_detokenize(self.request, None)


def _declared_by(message: Any) -> list[Any]:
    tools = message.get("tools") if isinstance(message, dict) else None
    if tools and not isinstance(tools, list):
        raise invalid("messages", "a message's `tools` must be a list")
    return tools or []


def _check_output_schemas(request: Any) -> None:
    if wrapper := getattr(request.response_format, "json_schema", None):
        check_schemas("response_format", [wrapper.json_schema])
    if request.structured_outputs and isinstance(request.structured_outputs.json, dict):
        check_schemas("structured_outputs", [request.structured_outputs.json])

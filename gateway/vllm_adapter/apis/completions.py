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

from gateway.apis.chat import prepare_chat
from gateway.apis.checks import check_schemas
from gateway.body import Body
from gateway.frontend import server_event
from gateway.token_ids import read_token_ids
from gateway.vllm_adapter.apis.call import HandlerCall
from gateway.vllm_adapter.prompt_echo import with_prompt


class CompletionCall(HandlerCall):
    def read(self, body: Body) -> Any:
        # vLLM's union would try a list of token ids as each kind of prompt.
        token_ids = read_token_ids(body.get("prompt"))
        fields = {"request_id": self.request_id, **body, **({"prompt": [0]} if token_ids else {})}
        request = self.validate(CompletionRequest, fields)
        request.prompt = token_ids or request.prompt
        prompt = request.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        self.check_count("n", request.n * (len(prompt) if is_batch else 1), "choices")
        _check_output_schemas(request)
        return request

    async def handle(self) -> Any:
        return await self.handlers.openai_serving_completion.create_completion(self.request)

    def dump(self, answer: Any) -> Any:
        return self._with_batch_usage(answer.model_dump())

    def frame(self, event: str) -> str:
        if len(self.context.usage.prompts) == 1 or '"cached_tokens":' not in event:
            return with_prompt(event, self.context)
        chunk = self._with_batch_usage(orjson.loads(event.removeprefix("data: ")))
        return with_prompt(server_event(chunk), self.context)

    def _with_batch_usage(self, answer: Any) -> Any:
        """vLLM adds up the prompts' tokens, but gives the cached tokens of only one."""
        if details := answer["usage"].get("prompt_tokens_details"):
            details["cached_tokens"] = self.context.usage.num_cached
        return answer


class ChatCall(HandlerCall):
    def read(self, body: Body) -> Any:
        request = self.read_chat(ChatCompletionRequest, {"request_id": self.request_id, **body})
        self.context.num_choices = request.n or 1
        self.check_count("n", self.context.num_choices, "choices")
        _check_output_schemas(request)
        if request.response_format:
            self.context.format_param = "response_format"
        return request

    def read_chat(self, model: Any, body: Body) -> Any:
        messages = prepare_chat(body, self.context)
        self.take_allowed_tools(body)
        # `ConversationReader` checks the messages, at a fraction of the cost of vLLM's unions.
        request = self.validate(model, {**body, "messages": []})
        request.messages = messages
        self.read_tools(request)
        return request

    async def handle(self) -> Any:
        return await self.handlers.openai_serving_chat.create_chat_completion(self.request)

    def dump(self, answer: ChatCompletionResponse) -> Any:
        dumped = answer.model_dump()
        for choice in dumped["choices"]:
            choice["message"]["reasoning_content"] = choice["message"]["reasoning"]
        return dumped

    def frame(self, event: str) -> str:
        if '"reasoning":' not in event:  # as a key: in a string, its quotes would be escaped
            return with_prompt(event, self.context)
        chunk = orjson.loads(event.removeprefix("data: "))
        for choice in chunk["choices"]:
            choice["delta"]["reasoning_content"] = choice["delta"].get("reasoning")
        return with_prompt(server_event(chunk), self.context)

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


class TokenizeCall(ChatCall):
    def read(self, body: Body) -> Any:
        if "messages" in body:
            return self.read_chat(tokenize.TokenizeChatRequest, body)
        return self.validate(tokenize.TokenizeCompletionRequest, body)

    async def handle(self) -> Any:
        return await self.handlers.serving_tokenization.create_tokenize(self.request, None)

    def dump(self, answer: Any) -> Any:
        return answer.model_dump()


class DetokenizeCall(HandlerCall):
    def read(self, body: Body) -> Any:
        request = self.validate(tokenize.DetokenizeRequest, body)
        self.serving.engine.renderer.validate_token_ids(request.tokens, parameter="tokens")
        return request

    async def handle(self) -> Any:
        return await self.handlers.serving_tokenization.create_detokenize(self.request, None)


def _check_output_schemas(request: Any) -> None:
    if wrapper := getattr(request.response_format, "json_schema", None):
        check_schemas("response_format", [wrapper.json_schema])
    if request.structured_outputs and isinstance(request.structured_outputs.json, dict):
        check_schemas("structured_outputs", [request.structured_outputs.json])

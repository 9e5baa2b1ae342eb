"""Refusing a prompt that does not fit the context: early, and in words that agents recognise."""

import asyncio
from typing import Any

from vllm.renderers.base import BaseRenderer
from vllm.renderers.kimi_k3 import KimiK3Renderer

from gateway.context import CURRENT
from gateway.conversation import Message
from gateway.text_size import check_text_size, may_be_far_over, too_long


class ContextLimit(BaseRenderer):
    """Goes before a model's renderer among a class's bases. Only the event loop calls it."""

    async def check_chat_size(self, messages: list[Message], params: Any) -> None:
        if self.may_be_far_over():
            if not isinstance(self, KimiK3Renderer):  # other formats drop earlier reasoning
                messages = [{**message, "reasoning": ""} for message in messages]
            history = [{**message, "tools": None} for message in messages]  # all are in `params`
            await self._check_text_size([params.chat_template_kwargs.get("tools"), history])

    async def tokenize_prompt_async(self, prompt: Any, params: Any) -> Any:
        if "prompt_token_ids" not in prompt and self.may_be_far_over():
            await self._check_text_size(prompt.get("prompt"))
        return await super().tokenize_prompt_async(prompt, params)

    async def process_for_engine_async(self, *args: Any, **options: Any) -> Any:
        """vLLM lets a prompt fill the context, and then complains about `max_tokens`."""
        rendered = await super().process_for_engine_async(*args, **options)
        limit = getattr(options.get("tok_params"), "max_total_tokens", None)
        if limit and (num_tokens := len(rendered.get("prompt_token_ids", ()))) >= limit:
            raise too_long(num_tokens, limit)
        return rendered

    def may_be_far_over(self) -> bool:
        return may_be_far_over(CURRENT.get().num_body_bytes, self.model_config.max_model_len)

    async def _check_text_size(self, value: Any) -> None:
        def count(text: str) -> int:
            # With any option, K3's tokenizer takes a slow path and logs a warning.
            return len(self.tokenizer.encode(text))

        async def count_in_turn(text: str) -> int:
            return await asyncio.get_running_loop().run_in_executor(self._executor, count, text)

        await check_text_size(value, count_in_turn, self.model_config.max_model_len)

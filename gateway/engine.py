"""vLLM's `AsyncLLM` over the router."""

import asyncio
from typing import Any
from unittest.mock import patch

from vllm.config import VllmConfig
from vllm.exceptions import GenerationError
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient

from gateway.context import CURRENT
from gateway.engine_client import RouterClient
from gateway.k3.parser import Detokenizer, Vocabulary
from gateway.vllm_errors import from_exception


class Engine(AsyncLLM):
    k3_vocabulary: Vocabulary | None = None
    """Set where the gateway's own parser reads chat answers."""

    def __init__(self, vllm_config: VllmConfig, client: RouterClient) -> None:
        # AsyncLLM takes no client: it calls this factory, which would start an engine.
        with patch.object(EngineCoreClient, "make_async_mp_client", return_value=client):
            super().__init__(vllm_config, None, log_stats=False, log_requests=False)

    async def add_request(self, request_id: str, prompt: Any, params: Any, **options: Any) -> Any:
        context = CURRENT.get()
        try:
            if params.structured_outputs:
                self._place_grammar(params.structured_outputs, options)
                # Checking a grammar means compiling it, which must not hold up other streams.
                prompt = await asyncio.to_thread(
                    self.input_processor.process_inputs,
                    *(request_id, prompt, params, ("generate",)),
                    priority=options.get("priority", 0),
                )
            queue = await super().add_request(request_id, prompt, params, **options)
        except Exception as error:
            context.failure = from_exception(error)
            raise GenerationError(context.failure.message) from None
        if self.k3_vocabulary and context.chat_prompt:
            hides_tags = not context.has_markup_grammar
            # No output has been read yet: nothing above yields to the loop after the submit.
            for engine_id in context.engine_ids:
                state = self.output_processor.request_states[engine_id]
                state.detokenizer = Detokenizer(params, self.k3_vocabulary, hides_tags)
        return queue

    def _place_grammar(self, grammar: Any, options: dict[str, Any]) -> None:
        """A grammar starts after the reasoning, unless it writes the reasoning's end itself."""
        context = CURRENT.get()
        if context.chat_prompt:
            source = grammar.structural_tag or ""  # in a regex or a choice, a marker is only text
            context.has_markup_grammar = "<|close|>" in source
            covers_reasoning = "<|close|>think" in source
            options["reasoning_ended"] = covers_reasoning or not context.chat_prompt.is_thinking
        elif self.k3_vocabulary:
            options["reasoning_ended"] = True  # a raw prompt has no reasoning to wait for

"""vLLM's `AsyncLLM` over the router."""

from array import array
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from types import SimpleNamespace
from typing import Any

from vllm.config import VllmConfig
from vllm.exceptions import GenerationError
from vllm.v1.engine import async_llm, output_processor
from vllm.v1.engine.detokenizer import IncrementalDetokenizer

from cluster_api.sampling import check_sizes, without_grammar
from gateway.context import CURRENT
from gateway.k3.validation import ValueCollector
from gateway.vllm_adapter.engine_client import RouterClient
from gateway.vllm_adapter.errors import from_exception
from gateway.vllm_adapter.grammar_checks import GrammarChecker
from gateway.vllm_adapter.k3_grammar import K3Grammars
from gateway.vllm_adapter.k3_parser import K3Detokenizer, K3Vocabulary


@contextmanager
def supplying(client: RouterClient, renderer: Any) -> Iterator[None]:
    """An `AsyncLLM` that is constructed in this block uses these two, and starts no engine.

    Its constructor takes neither, so the factories that it calls are replaced meanwhile.
    """
    factories = async_llm.EngineCoreClient, async_llm.renderer_from_config
    async_llm.EngineCoreClient = SimpleNamespace(make_async_mp_client=lambda **_: client)
    async_llm.renderer_from_config = lambda _: renderer
    try:
        yield
    finally:
        async_llm.EngineCoreClient, async_llm.renderer_from_config = factories


class GatewayEngine(async_llm.AsyncLLM):
    """What vLLM's handlers generate with. It owns each answer's detokeniser and stop strings.

    Only the event loop calls it, with `CURRENT` set. A request that it cannot add has the reason
    in its context's `failure`, since the handlers would report a 500.
    """

    def __init__(
        self,
        vllm_config: VllmConfig,
        client: RouterClient,
        renderer: Any,
        grammars: GrammarChecker,
        k3_vocabulary: K3Vocabulary | None,
        strict_level: str | None,
    ) -> None:
        """`k3_vocabulary` is given where the gateway's own parser reads chat answers."""
        self._grammars, self._k3_vocabulary = grammars, k3_vocabulary
        self._k3_grammars = k3_vocabulary and K3Grammars(k3_vocabulary.marker_ids, strict_level)
        with supplying(client, renderer):
            super().__init__(vllm_config, None, log_stats=False, log_requests=False)
        # vLLM takes no detokeniser class. A process has one engine.
        output_processor.IncrementalDetokenizer = SimpleNamespace(
            from_new_request=self._detokenizer
        )

    async def generate(
        self, prompt: Any, params: Any, request_id: str, **options: Any
    ) -> AsyncIterator[Any]:
        """The handlers count their `usage` from these outputs, so the tenant's count does too."""
        context = CURRENT.get()
        prompts, collectors = context.usage.prompts, dict[int, ValueCollector]()
        async with aclosing(super().generate(prompt, params, request_id, **options)) as outputs:
            async for output in outputs:
                num_tokens = sum(len(choice.token_ids) for choice in output.outputs)
                prompts[request_id].tell(output.num_cached_tokens or 0, num_tokens)
                for choice in output.outputs:
                    # A stop token, or a repetition, must not pass for the end of a call.
                    is_stopped = choice.finish_reason and context.detokenizers
                    if is_stopped and context.detokenizers[choice.index].has_cut_call:
                        choice.finish_reason = "length"
                    if context.unheld:
                        await self._check_values(choice, collectors)
                yield output

    async def _check_values(self, choice: Any, collectors: dict[int, ValueCollector]) -> None:
        """Before the client sees a value's end, so that it never acts on one that is invalid."""
        context = CURRENT.get()
        assert context.chat_prompt is not None
        if choice.index not in collectors:
            collectors[choice.index] = ValueCollector(
                context.unheld, context.chat_prompt.is_thinking
            )
        has_ended = bool(choice.finish_reason) and context.detokenizers[choice.index].has_ended
        try:
            for value in collectors[choice.index].read(choice.text, has_ended):
                await self._grammars.check_value(value)
        except Exception as error:
            context.failure = from_exception(error)
            raise GenerationError(context.failure.message) from None

    async def add_request(self, request_id: str, prompt: Any, params: Any, **options: Any) -> Any:
        context = CURRENT.get()
        try:
            check_sizes(params)
            context.num_rendered_tokens = len(prompt.get("prompt_token_ids", ()))
            await self._place_grammar(params, options)
            if params.structured_outputs:
                priority = options.get("priority", 0)
                grammar = await self._grammars.check(params.structured_outputs)
                prompt = self.input_processor.process_inputs(
                    request_id, prompt, without_grammar(params), ("generate",), priority=priority
                )
                prompt.sampling_params.structured_outputs = grammar
            return await super().add_request(request_id, prompt, params, **options)
        except Exception as error:
            context.failure = from_exception(error)
            raise GenerationError(context.failure.message) from None

    def _detokenizer(self, tokenizer: Any, request: Any) -> Any:
        """For each choice in turn, while `add_request` runs."""
        context = CURRENT.get()
        if not (self._k3_vocabulary and context.chat_prompt):
            if isinstance(request.prompt_token_ids, array):
                request.prompt_token_ids = request.prompt_token_ids.tolist()
            return IncrementalDetokenizer.from_new_request(tokenizer, request)
        params, is_thinking = request.sampling_params, context.chat_prompt.is_thinking
        context.detokenizers.append(K3Detokenizer(params, self._k3_vocabulary, is_thinking))
        return context.detokenizers[-1]

    async def _place_grammar(self, params: Any, options: dict[str, Any]) -> None:
        """A grammar starts after the reasoning, unless it writes the reasoning's end itself."""
        context = CURRENT.get()
        if not context.chat_prompt:
            if self._k3_vocabulary:
                options["reasoning_ended"] = True  # a raw prompt has no reasoning to wait for
        elif self._k3_grammars and (ours := await self._k3_grammars.choose(params, context)):
            params.structured_outputs, options["reasoning_ended"] = ours, True
        elif params.structured_outputs:
            covers_reasoning = "<|close|>think" in (params.structured_outputs.structural_tag or "")
            options["reasoning_ended"] = covers_reasoning or not context.chat_prompt.is_thinking

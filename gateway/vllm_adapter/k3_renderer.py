"""`ChatEncoder` in the place of vLLM's K3 renderer."""

import logging
from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any

from vllm.config import VllmConfig
from vllm.multimodal.media.connector import merge_media_io_kwargs
from vllm.renderers import kimi_k3
from vllm.renderers.chat_utils import parse_chat_messages_async

from cluster_api.config.gateway import GatewayConfig
from gateway.context import CURRENT, ChatPrompt, RequestContext
from gateway.conversation import Message, images_of, newest_request, notice
from gateway.errors import invalid
from gateway.k3.encoder import ChatEncoder, Encoded, Group, Options
from gateway.k3.history import History, HistoryIndex
from gateway.k3.results import label_results
from gateway.vllm_adapter.errors import from_exception
from gateway.vllm_adapter.k3_parser import K3Vocabulary
from gateway.vllm_adapter.renderer import CheckedRendering

logger = logging.getLogger(__name__)

_NEAREST_EFFORTS = {"minimal": "low", "medium": "high", "xhigh": "max"}
_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
_TOOLS = [{"type": "function", "function": {"name": "f"}}]
_PROBE: list[Message] = [
    {"role": "system", "content": "a"},
    {"role": "user", "content": "b"},
    {"role": "assistant", "content": "c", "reasoning": "d", "tool_calls": [_CALL]},
    {"role": "tool", "content": "e", "tool_call_id": "a"},
    {"role": "system", "content": "f"},
    {"role": "user", "content": "g"},
]


class K3Renderer(CheckedRendering, kimi_k3.KimiK3Renderer):
    """Owns the cache of tokenised messages. Only the event loop calls it, with `CURRENT` set.

    A rendered chat has its `chat_prompt` in its context, which the parser and the router need.
    """

    def __init__(self, vllm_config: VllmConfig, tokenizer: Any, config: GatewayConfig) -> None:
        super().__init__(vllm_config, tokenizer, config)
        self.vocabulary = K3Vocabulary(self.tokenizer)
        self._encode_chat = partial(self.tokenizer.apply_chat_template, tokenize=True)
        index_bytes = config.token_cache_bytes // 8
        encoder = ChatEncoder(self._encode_chat, config.token_cache_bytes - index_bytes)
        self._encoder: ChatEncoder | None = encoder
        self._histories = HistoryIndex(encoder, index_bytes)

    @property
    def nearest_efforts(self) -> dict[str, str]:
        """For each of OpenAI's efforts that this model lacks, the one that stands for it."""
        return {k: v for k, v in _NEAREST_EFFORTS.items() if k not in self._thinking_efforts}

    async def check_encoder(self) -> None:
        """Gives up the cache if this checkpoint's messages do depend on their neighbours."""
        options = {"tools": _TOOLS, "tool_choice": "required", "add_generation_prompt": True}
        options |= {"thinking_effort": "low", "return_dict": False}
        in_parts = await self._tokenise(_PROBE, options, "")
        if in_parts.token_ids.tolist() != self._encode_chat(_PROBE, **options):
            logger.warning("this chat format cannot be tokenised by message: the cache is off")
            self._encoder = None

    async def render_messages_async(self, given: Sequence[Any], params: Any) -> Any:
        """The messages that it returns lack those that were skipped. vLLM reads only the last."""
        context, prompt, left_out = CURRENT.get(), {}, set[str]()
        options, tenant = self._template_options(params, context), context.caller.tenant
        is_continued = options.pop("continue_final_message", False)
        history = History()
        if not self.may_be_far_over():  # or all of its text must be counted first
            history = self._histories.find(given, options, tenant)
        messages = await self.read_messages(given, params, left_out, history.skipped)
        messages = label_results(messages, left_out, history.call_names)
        context.ignored |= left_out
        if images := images_of(messages):
            prompt = await self._load_readable_images(messages, params, context.ignored)
            messages = [_without_urls(message) for message in messages]
        if is_continued:
            if messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]:
                raise invalid("messages", "the last one is continued, so it must be assistant text")
            options.pop("tool_choice", None)
            options.pop("response_format", None)
        encoded = await self._tokenise(messages, options, tenant, history.groups)
        if not (left_out or images):
            self._histories.keep(history, encoded.settled_keys)
        ids = encoded.token_ids
        for _ in range(2 if is_continued else 0):  # the closers of the message and of its response
            while ids.pop() != self.vocabulary.close_id:
                pass
        context.chat_prompt = ChatPrompt(
            # An image grows into many tokens later on, which would move the position.
            0 if images and _has_system_image(messages) else encoded.num_system_tokens,
            encoded.num_tail_tokens,
            bool(options.get("thinking", True) and options.get("add_generation_prompt")),
            is_continued and bool(messages[-1]["content"]),
        )
        return messages, {**prompt, "prompt_token_ids": ids.tolist() if prompt else ids}

    async def _tokenise(
        self, messages: list[Message], options: Options, tenant: str, skipped: Sequence[Group] = ()
    ) -> Encoded:
        if self._encoder is None:
            return Encoded(array("I", self._encode_chat(messages, **options)), 0, 0)
        return await self._encoder(messages, options, tenant, skipped)

    def _template_options(self, params: Any, context: RequestContext) -> Options:
        options: Options = params.get_apply_chat_template_kwargs()
        kimi_k3._apply_k3_thinking_kwargs(options, self._thinking_efforts)
        del options["tokenize"]
        if context.num_inline_tools and options.get("tools"):
            options["tools"] = options["tools"][: -context.num_inline_tools]
        if options.get("tools"):
            options["tools"] = [_as_declared(tool) for tool in options["tools"]]
        if params.tool_choice not in (None, "auto"):
            # The format has no notice for a named tool. The grammar holds the model to the name.
            options["tool_choice"] = "none" if params.tool_choice == "none" else "required"
        if response_format := params.response_format or context.response_format:
            options["response_format"] = kimi_k3._dump_k3_template_value(response_format)
        return options

    async def _load_readable_images(
        self, messages: list[Message], params: Any, ignored: set[str]
    ) -> dict[str, Any]:
        """An image in the history that can no longer be loaded becomes a notice."""
        try:
            return await self._load_images(images_of(messages), params)
        except Exception as error:
            newest = newest_request(messages)
            earlier = images_of([message for message in messages if message is not newest])
            if not earlier or from_exception(error).status >= 500:
                raise
        for image in earlier:
            try:
                await self._load_images([image], params)
            except Exception:
                ignored.add("image")
                image.clear()
                image.update(notice("an image that could not be loaded"))
        images = images_of(messages)
        return await self._load_images(images, params) if images else {}

    async def _load_images(self, images: list[dict[str, Any]], params: Any) -> dict[str, Any]:
        _, data, _ = await parse_chat_messages_async(
            [{"role": "user", "content": images}],
            self.model_config,
            content_format="openai",
            media_io_kwargs=merge_media_io_kwargs(
                kimi_k3._K3_MEDIA_IO_DEFAULTS, params.media_io_kwargs
            ),
            mm_processor_kwargs=params.mm_processor_kwargs,
        )
        return {"multi_modal_data": data}


def _as_declared(tool: dict[str, Any]) -> dict[str, Any]:
    """Without the nulls that vLLM puts for what the client left out."""
    function = {name: value for name, value in tool["function"].items() if value is not None}
    return {**tool, "function": function}


def _without_urls(message: Message) -> Message:
    if isinstance(message["content"], str):
        return message
    parts = [part if part["type"] == "text" else {"type": "image"} for part in message["content"]]
    return {**message, "content": parts}


def _has_system_image(messages: list[Message]) -> bool:
    systems = (message["content"] for message in messages if message["role"] == "system")
    return any({"type": "image"} in content for content in systems if isinstance(content, list))

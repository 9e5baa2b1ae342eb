"""The gateway's checks, in front of any of vLLM's renderers."""

import asyncio
from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig

from cluster_api.config.gateway import GatewayConfig
from gateway.context import CURRENT
from gateway.conversation import ConversationReader, Message
from gateway.documents import DocumentReader
from gateway.token_ids import by_largest
from gateway.vllm_adapter.context_limit import ContextLimit

_THREADED_MESSAGES_BYTES = 1 << 20


class CheckedRendering(ContextLimit):
    """Goes before a model's renderer among a class's bases, so that no chat is left unchecked."""

    def __init__(self, vllm_config: VllmConfig, tokenizer: Any, config: GatewayConfig) -> None:
        super().__init__(vllm_config, tokenizer)
        self._gateway_config, self._documents = config, DocumentReader()

    def validate_token_ids(self, token_ids: Sequence[int], **options: Any) -> None:
        by_largest(super().validate_token_ids)(token_ids, **options)

    async def render_messages_async(self, given: Sequence[Any], params: Any) -> Any:
        messages = await self.read_messages(given, params, CURRENT.get().ignored)
        # Only K3 declares tools in a message. Other models have them all at the top.
        messages = [message for message in messages if "tools" not in message]
        return await super().render_messages_async(messages, params)

    async def read_messages(
        self, given: Sequence[Any], params: Any, ignored: set[str], skipped: range = range(0)
    ) -> list[Message]:
        """Checked, and with their documents as text. Raises ApiError."""
        context, takes_images = CURRENT.get(), self.model_config.supports_multimodal_inputs
        reader = ConversationReader(self._gateway_config, takes_images, ignored)
        if context.num_body_bytes > _THREADED_MESSAGES_BYTES:
            messages = await asyncio.to_thread(reader.read, given, skipped)
        else:
            messages = reader.read(given, skipped)
        await self._documents.read(messages, context.caller.tenant, ignored)
        await self.check_chat_size(messages, params)
        return messages

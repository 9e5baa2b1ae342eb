"""The gateway's checks, in front of any of vLLM's renderers."""

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig

from cluster_api.config.gateway import GatewayConfig
from gateway.context import CURRENT
from gateway.conversation import ConversationReader, Message
from gateway.documents import DocumentReader
from gateway.token_ids import by_largest
from gateway.vllm_adapter.context_limit import ContextLimit


class CheckedRendering(ContextLimit):
    """Goes before a model's renderer among a class's bases, so that no chat is left unchecked."""

    def __init__(self, vllm_config: VllmConfig, tokenizer: Any, config: GatewayConfig) -> None:
        super().__init__(vllm_config, tokenizer)
        self._gateway_config, self._documents = config, DocumentReader()

    def validate_token_ids(self, token_ids: Sequence[int], **options: Any) -> None:
        by_largest(super().validate_token_ids)(token_ids, **options)

    async def render_messages_async(self, given: Sequence[Any], params: Any) -> Any:
        context, takes_images = CURRENT.get(), self.model_config.supports_multimodal_inputs
        reader = ConversationReader(self._gateway_config, takes_images, context.ignored)
        messages = reader.read(given)
        await self._documents.read(messages, context.caller.tenant, context.ignored)
        await self.check_chat_size(messages, params)
        return await self.render_checked(messages, params)

    async def render_checked(self, messages: list[Message], params: Any) -> Any:
        # Only K3 declares tools in a message. Other models have them all at the top.
        messages = [message for message in messages if "tools" not in message]
        return await super().render_messages_async(messages, params)

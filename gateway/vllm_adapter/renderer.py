"""The gateway's checks, in front of any of vLLM's renderers."""

from collections.abc import Sequence
from typing import Any

from vllm.config import VllmConfig

from cluster_api.config.gateway import GatewayConfig
from gateway.conversation import Message, images_of, read_conversation
from gateway.errors import invalid
from gateway.token_ids import by_largest
from gateway.vllm_adapter.context_limit import ContextLimit


class CheckedRendering(ContextLimit):
    """Goes before a model's renderer among a class's bases, so that no chat is left unchecked."""

    def __init__(self, vllm_config: VllmConfig, tokenizer: Any, config: GatewayConfig) -> None:
        super().__init__(vllm_config, tokenizer)
        self._gateway_config = config

    def validate_token_ids(self, token_ids: Sequence[int], **options: Any) -> None:
        by_largest(super().validate_token_ids)(token_ids, **options)

    async def render_messages_async(self, given: Sequence[Any], params: Any) -> Any:
        messages = read_conversation(given, self._gateway_config)
        if not self.model_config.supports_multimodal_inputs and images_of(messages):
            raise invalid("messages", "this model does not take images")
        await self.check_chat_size(messages, params)
        return await self.render_checked(messages, params)

    async def render_checked(self, messages: list[Message], params: Any) -> Any:
        # Only K3 declares tools in a message. Other models have them all at the top.
        messages = [message for message in messages if "tools" not in message]
        return await super().render_messages_async(messages, params)

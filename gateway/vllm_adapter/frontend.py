"""The gateway's `Frontend`, on vLLM's handlers."""

from typing import Any

from prometheus_client import generate_latest
from vllm.v1.metrics.prometheus import get_prometheus_registry

from cluster_api.config.gateway import GatewayConfig
from cluster_api.fork_server import ForkServer
from gateway.apis.models import for_both_sdks
from gateway.body import Body
from gateway.context import RequestContext
from gateway.errors import ApiError
from gateway.frontend import ApiCall, ApiPath, Frontend
from gateway.streams import TokenStreams
from gateway.vllm_adapter.apis import completions, messages, responses
from gateway.vllm_adapter.apis.call import HandlerCall
from gateway.vllm_adapter.errors import from_exception
from gateway.vllm_adapter.serving import Serving, build_serving

_CALLS: dict[ApiPath, type[HandlerCall]] = {
    ApiPath.COMPLETIONS: completions.CompletionCall,
    ApiPath.CHAT: completions.ChatCall,
    ApiPath.RESPONSES: responses.ResponsesCall,
    ApiPath.INPUT_TOKENS: responses.InputTokensCall,
    ApiPath.MESSAGES: messages.MessagesCall,
    ApiPath.COUNT_TOKENS: messages.CountTokensCall,
    ApiPath.TOKENIZE: completions.TokenizeCall,
    ApiPath.DETOKENIZE: completions.DetokenizeCall,
}


class VllmFrontend:
    """Owns vLLM's engine client and handlers. It keeps nothing about a request."""

    def __init__(self, serving: Serving) -> None:
        self._serving, self._registry = serving, get_prometheus_registry()

    @property
    def is_healthy(self) -> bool:
        return not self._serving.engine.errored

    def read_call(
        self, path: ApiPath, body: Body, context: RequestContext, request_id: str
    ) -> ApiCall:
        try:
            return _CALLS[path](body, context, self._serving, request_id)
        except (AttributeError, LookupError, TypeError, AssertionError) as error:
            # vLLM's validators look into some fields before their types are checked.
            raise ApiError(400, f"a field has the wrong shape: {error!r}") from None
        except Exception as error:
            raise from_exception(error) from None

    async def abort(self, context: RequestContext) -> None:
        await self._serving.engine.abort(context.engine_ids, internal=True)

    def explain(self, error: Exception) -> ApiError:
        return from_exception(error)

    async def list_models(self) -> Any:
        listed = await self._serving.handlers.openai_serving_models.show_available_models()
        return for_both_sdks(listed.model_dump())

    def metrics(self) -> bytes:
        return generate_latest(self._registry)


async def build_frontend(
    config: GatewayConfig, args: Any, forks: ForkServer, streams: TokenStreams
) -> Frontend:
    """`args` are those of `parse_flags`."""
    return VllmFrontend(await build_serving(config, args, forks, streams))

"""vLLM's `AsyncLLM`, with the router where its engine would be."""

import asyncio
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from vllm.config import VllmConfig
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.core_client import EngineCoreClient

from cluster_api.config import Config
from cluster_api.proto.generation_pb2 import FINISH_ERROR, Output
from gateway.context import CURRENT, RequestContext
from gateway.convert import to_engine_output, to_generate_request
from gateway.relay import Relay


class RouterClient:
    """The part of `EngineCoreClient` that the gateway's routes reach."""

    def __init__(self, config: Config) -> None:
        self.relay = Relay(config, self._on_outputs)
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        self.engine_ranks_managed = [0]
        self._outputs: asyncio.Queue[EngineCoreOutputs] = asyncio.Queue()
        self._requests: dict[str, tuple[RequestContext, int]] = {}

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",)

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        context = CURRENT.get()
        message = to_generate_request(request, context)
        self._requests[request.request_id] = context, len(request.prompt_token_ids)
        self.relay.submit(message)

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self._requests.pop(request_id, None)
            self.relay.cancel(request_id)

    async def get_output_async(self) -> EngineCoreOutputs:
        return await self._outputs.get()

    def shutdown(self, timeout: float | None = None) -> None:
        self.relay.close()

    def _on_outputs(self, outputs: Sequence[Output]) -> None:
        converted = []
        for output in outputs:
            context, num_prompt_tokens = self._requests[output.request_id]
            if output.HasField("placement"):
                context.placement = output.placement
            if output.HasField("reuse"):
                context.reuse = output.reuse
            if output.finish == FINISH_ERROR:
                context.error = output.error
            if output.finish:
                del self._requests[output.request_id]
            if output.token_ids or output.finish:
                converted.append(to_engine_output(output, num_prompt_tokens))
        if converted:
            self._outputs.put_nowait(EngineCoreOutputs(outputs=converted))


def build_async_llm(vllm_config: VllmConfig, client: RouterClient) -> Any:
    # AsyncLLM takes no client: it calls this factory, which would start an engine.
    with patch.object(EngineCoreClient, "make_async_mp_client", return_value=client):
        return AsyncLLM(vllm_config, None, log_stats=False, log_requests=False)

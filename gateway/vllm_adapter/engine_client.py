"""The router, where `AsyncLLM` expects its engine."""

from types import SimpleNamespace

from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest

from gateway.context import CURRENT
from gateway.streams import TokenStreams
from gateway.vllm_adapter.convert import to_engine_output, to_generate_request


class RouterClient:
    """The part of `EngineCoreClient` that the gateway's routes reach. It only converts."""

    def __init__(self, streams: TokenStreams) -> None:
        self._streams = streams
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        self.engine_ranks_managed = [0]

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",)

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        context = CURRENT.get()
        context.engine_ids.append(request.request_id)
        message = to_generate_request(request, context)
        self._streams.submit(message, context, request.external_req_id)

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self._streams.cancel(request_id)

    async def get_output_async(self) -> EngineCoreOutputs:
        due = await self._streams.take()
        return EngineCoreOutputs(outputs=[to_engine_output(*each) for each in due])

    def shutdown(self, timeout: float | None = None) -> None:
        self._streams.close()

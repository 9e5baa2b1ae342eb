"""The router, where `AsyncLLM` expects its engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequest

from cluster_api.config import Config
from cluster_api.errors import error_output
from cluster_api.proto import generation_pb2 as pb
from cluster_api.tokens import Token
from gateway.context import CURRENT, RequestContext
from gateway.convert import to_engine_output, to_generate_request
from gateway.errors import ApiError
from gateway.pacing import Pacer
from gateway.relay import Relay

_ENDINGS = (pb.FINISH_NONE, pb.FINISH_STOP, pb.FINISH_LENGTH, pb.FINISH_REPETITION)


@dataclass(slots=True)
class _Stream:
    context: RequestContext
    num_prompt_tokens: int
    has_tokens: bool = False


class RouterClient:
    """The part of `EngineCoreClient` that the gateway's routes reach."""

    def __init__(self, config: Config) -> None:
        self.relay = Relay(config, self._on_outputs)
        self.resources = SimpleNamespace(engine_dead=False, stop_requested=False)
        self.engine_ranks_managed = [0]
        self._pacer = Pacer(config.gateway.events_per_second)
        self._max_image_bytes = config.gateway.limits.image_bytes
        self._streams: dict[str, _Stream] = {}

    async def get_supported_tasks_async(self) -> tuple[str, ...]:
        return ("generate",)

    async def add_request_async(self, request: EngineCoreRequest) -> None:
        context = CURRENT.get()
        context.engine_ids.append(request.request_id)
        message = to_generate_request(request, context)
        most = self._max_image_bytes
        if message.media and context.num_choices * sum(map(len, message.engine_request)) > most:
            problem = f"the images decode to over {most} bytes (gateway.limits.image_bytes)"
            raise ApiError(413, problem)
        self._streams[request.request_id] = _Stream(context, len(request.prompt_token_ids))
        self.relay.submit(message)

    async def abort_requests_async(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self._streams.pop(request_id, None)
            self.relay.cancel(request_id)

    async def get_output_async(self) -> EngineCoreOutputs:
        converted = []
        for output in await self._pacer.take():
            if (stream := self._streams.get(output.request_id)) is None:
                continue
            if output.finish:
                del self._streams[output.request_id]
            if output.finish not in _ENDINGS:
                if output.finish != pb.FINISH_ERROR:  # this gateway's own cancels get no answer
                    problem = "the cluster cancelled the request"
                    output = error_output(output.request_id, pb.Error.UNAVAILABLE, problem)
                stream.context.failure = ApiError.of_cluster(output.error)
            stream.context.has_answered = True
            converted.append(to_engine_output(output, stream.num_prompt_tokens))
        return EngineCoreOutputs(outputs=converted)

    def shutdown(self, timeout: float | None = None) -> None:
        self.relay.close()

    def _on_outputs(self, outputs: Sequence[pb.Output | Token]) -> None:
        for output in outputs:
            if isinstance(output, tuple):
                self._pacer.put_token(*output)
                continue
            request_id = output.request_id
            if (stream := self._streams.get(request_id)) is None:
                continue
            is_first = not stream.has_tokens
            if is_first and output.HasField("placement"):
                stream.context.placement = output.placement
            if is_first and output.HasField("reuse"):
                stream.context.reuse = output.reuse
            if output.token_ids or output.finish:
                stream.has_tokens = True
                self._pacer.put(request_id, output, is_first or bool(output.finish))

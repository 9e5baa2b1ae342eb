"""This process's open requests, from their submission to their last output."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from cluster_api.config import Config
from cluster_api.errors import error_output
from cluster_api.proto import generation_pb2 as pb
from cluster_api.tokens import Token
from cluster_api.usage import PromptUsage
from gateway.context import RequestContext
from gateway.errors import ApiError
from gateway.pacing import Pacer
from gateway.recorder import TraceRecorder
from gateway.relay import Relay

_ENDINGS = (pb.FINISH_NONE, pb.FINISH_STOP, pb.FINISH_LENGTH, pb.FINISH_REPETITION)


@dataclass(slots=True)
class _TokenStream:
    context: RequestContext
    request: pb.GenerateRequest
    """The relay adds each token to its `output_token_ids`."""
    usage: PromptUsage
    started_at: float = field(default_factory=time.time)
    is_placed: bool = False
    has_tokens: bool = False


class TokenStreams:
    """Owns the relay and the pacer, and writes what the cluster says into each request's context.

    Only the event loop calls it, and only one task calls `take`. A stream is open from `submit`
    until `cancel`, or until `take` has returned its finish. Later outputs are dropped.
    """

    def __init__(self, config: Config) -> None:
        path = config.gateway.trace_path
        self._recorder = TraceRecorder(config, path) if path else None
        self.relay = Relay(config, self._on_outputs)
        self._pacer = Pacer(config.gateway.events_per_second)
        self._max_image_bytes = config.gateway.limits.image_bytes
        self._streams: dict[str, _TokenStream] = {}

    def submit(self, request: pb.GenerateRequest, context: RequestContext, prompt_id: str) -> None:
        """A prompt's choices share its id. Raises ApiError if its images are too large."""
        most = self._max_image_bytes
        if request.media and context.num_choices * sum(map(len, request.engine_request)) > most:
            problem = f"the images decode to over {most} bytes (gateway.limits.image_bytes)"
            raise ApiError(413, problem)
        usage = context.usage.open_prompt(prompt_id, len(request.packed_token_ids) // 4)
        context.submitted_at = context.submitted_at or time.monotonic()
        self._streams[request.request_id] = _TokenStream(context, request, usage)
        self.relay.submit(request)

    def cancel(self, request_id: str) -> None:
        self.relay.cancel(request_id)
        self._end(request_id)

    async def take(self) -> list[tuple[pb.Output, int]]:
        """Waits for the outputs that are due. Each comes with the length of its prompt."""
        due = []
        for output in await self._pacer.take():
            if (stream := self._streams.get(output.request_id)) is None:
                continue
            if output.finish:
                self._end(output.request_id)
            if output.finish not in _ENDINGS:
                if output.finish != pb.FINISH_ERROR:  # this gateway's own cancels get no answer
                    problem = "the cluster cancelled the request"
                    output = error_output(output.request_id, pb.Error.UNAVAILABLE, problem)
                stream.context.failure = ApiError.of_cluster(output.error)
            stream.context.has_answered = True
            due.append((output, stream.usage.num_input))
        return due

    def close(self) -> None:
        self.relay.close()

    def _end(self, request_id: str) -> None:
        if (stream := self._streams.pop(request_id, None)) and self._recorder:
            self._recorder.record(stream.request, stream.started_at)

    def _on_outputs(self, outputs: Sequence[pb.Output | Token]) -> None:
        for output in outputs:
            if isinstance(output, tuple):
                if stream := self._streams.get(output[0]):
                    stream.usage.add_tokens(1)
                    self._pacer.put_token(*output)
                continue
            request_id = output.request_id
            if (stream := self._streams.get(request_id)) is None:
                continue
            is_first, context = not stream.has_tokens, stream.context
            stream.usage.observe(output)
            if output.HasField("placement"):
                context.num_moves += stream.is_placed
                stream.is_placed = True
                if is_first:
                    context.placement = output.placement
            if is_first and output.HasField("reuse"):
                context.reuse, context.timing = output.reuse, output.timing
                context.first_token_at = context.first_token_at or time.monotonic()
            if output.token_ids or output.finish:
                stream.has_tokens = True
                self._pacer.put(request_id, output, is_first or bool(output.finish))

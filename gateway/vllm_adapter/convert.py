"""Between vLLM's engine messages and the router's."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.outputs import LogprobsLists, LogprobsTensors
from vllm.v1.serial_utils import MsgpackEncoder

from cluster_api.proto import generation_pb2 as pb
from cluster_api.tracing import TRACEPARENT
from gateway.context import ChatPrompt, RequestContext
from gateway.token_ids import as_packed

_FINISHES = {
    pb.FINISH_NONE: None,
    pb.FINISH_STOP: FinishReason.STOP,
    pb.FINISH_LENGTH: FinishReason.LENGTH,
    pb.FINISH_ERROR: FinishReason.ERROR,
    pb.FINISH_REPETITION: FinishReason.REPETITION,
}
_ENCODER = MsgpackEncoder()


def to_generate_request(given: EngineCoreRequest, context: RequestContext) -> pb.GenerateRequest:
    params, rest = given.sampling_params, copy(given)
    request = pb.GenerateRequest(
        request_id=given.request_id,
        packed_token_ids=as_packed(given.prompt_token_ids).tobytes(),
        sampling=pb.Sampling(
            max_tokens=params.max_tokens, seed=params.seed, prompt_logprobs=params.prompt_logprobs
        ),
        cache_salt=given.cache_salt or "",
        route=context.route,
        session_id=context.session_id,
        traceparent=TRACEPARENT.get(),
        checkpoints=_checkpoints(context.chat_prompt, len(given.prompt_token_ids)),
    )
    context.caller.stamp(request, given.priority)
    rest.prompt_token_ids, rest.cache_salt = None, request.cache_salt or None
    if given.mm_features:
        rest.mm_features = [_salted(feature, request.cache_salt) for feature in given.mm_features]
        for feature in rest.mm_features:
            request.media.add(offset=feature.mm_position.offset, digest=feature.identifier)
    request.engine_request.extend(bytes(frame) for frame in _ENCODER.encode(rest))
    return request


def _checkpoints(prompt: ChatPrompt | None, num_tokens: int) -> list[int]:
    if prompt is None:
        return []
    positions = {prompt.num_system_tokens, num_tokens - prompt.num_tail_tokens}
    return sorted(position for position in positions if 0 < position < num_tokens)


def _salted(feature: Any, salt: str) -> Any:
    """A worker keeps an image's embedding under its digest, and that is a cache like any other."""
    digest = sha256(f"{feature.identifier}\0{salt}".encode()).hexdigest()
    return replace(feature, identifier=digest, mm_hash=digest)


def to_engine_output(output: pb.Output, num_prompt_tokens: int) -> EngineCoreOutput:
    result = EngineCoreOutput(
        output.request_id, list(output.token_ids), finish_reason=_FINISHES[output.finish]
    )
    if output.logprobs:
        result.new_logprobs = LogprobsLists(*_columns(output.logprobs))
    if output.prompt_logprobs:
        columns = map(torch.from_numpy, _columns(output.prompt_logprobs))
        result.new_prompt_logprobs_tensors = LogprobsTensors(*columns)
    if output.HasField("reuse"):
        result.prefill_stats = PrefillStats()
        result.prefill_stats.set(num_prompt_tokens, output.reuse.num_cached_tokens, 0)
    if output.HasField("stop_token_id"):
        result.stop_reason = output.stop_token_id
    if output.finish == pb.FINISH_ERROR:
        result.error = RequestError("cluster_error", output.error.message)
    return result


def _columns(rows: Sequence[pb.Logprobs]) -> tuple[Any, Any, Any]:
    """Rows are as wide as the widest request in their step, so they are cut to the narrowest."""
    width = min(len(row.token_ids) for row in rows)
    return (
        np.array([row.token_ids[:width] for row in rows], np.int32),
        np.array([row.values[:width] for row in rows], np.float32),
        np.array([row.rank for row in rows], np.int32),
    )

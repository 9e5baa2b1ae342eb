"""Between vLLM's engine messages and the router's."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
import torch
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.metrics.stats import PrefillStats
from vllm.v1.outputs import LogprobsLists, LogprobsTensors
from vllm.v1.serial_utils import MsgpackEncoder

from cluster_api.keys import pack_tokens
from cluster_api.proto import generation_pb2 as pb
from gateway.context import RequestContext

_FINISHES = {
    pb.FINISH_NONE: None,
    pb.FINISH_STOP: FinishReason.STOP,
    pb.FINISH_LENGTH: FinishReason.LENGTH,
    pb.FINISH_CANCELLED: FinishReason.ABORT,
    pb.FINISH_ERROR: FinishReason.ERROR,
    pb.FINISH_REPETITION: FinishReason.REPETITION,
}
_ENCODER = MsgpackEncoder()


def to_generate_request(given: EngineCoreRequest, context: RequestContext) -> pb.GenerateRequest:
    params, rest = given.sampling_params, copy(given)
    rest.prompt_token_ids = None
    return pb.GenerateRequest(
        request_id=given.request_id,
        packed_token_ids=pack_tokens(given.prompt_token_ids),
        sampling=pb.Sampling(
            max_tokens=params.max_tokens, seed=params.seed, prompt_logprobs=params.prompt_logprobs
        ),
        cache_salt=given.cache_salt or "",
        route=context.route,
        checkpoints=context.checkpoints,
        engine_request=[bytes(frame) for frame in _ENCODER.encode(rest)],
        media=[
            pb.Media(offset=feature.mm_position.offset, digest=feature.identifier)
            for feature in given.mm_features or ()
        ],
    )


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
        code = "validation_error" if output.error.code == pb.Error.INVALID else "cluster_error"
        result.error = RequestError(code, output.error.message)
    return result


def _columns(rows: Sequence[pb.Logprobs]) -> tuple[Any, Any, Any]:
    """Rows are as wide as the widest request in their step, so they are cut to the narrowest."""
    width = min(len(row.token_ids) for row in rows)
    return (
        np.array([row.token_ids[:width] for row in rows], np.int32),
        np.array([row.values[:width] for row in rows], np.float32),
        np.array([row.rank for row in rows], np.int32),
    )

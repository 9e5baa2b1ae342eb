"""vLLM's outputs as protocol messages."""

from typing import Any

from vllm.v1.engine import EngineCoreOutput, FinishReason

from cluster_api.errors import error_output
from cluster_api.proto import generation_pb2 as pb

_FINISHES = {
    None: pb.FINISH_NONE,
    FinishReason.STOP: pb.FINISH_STOP,
    FinishReason.LENGTH: pb.FINISH_LENGTH,
    FinishReason.ABORT: pb.FINISH_CANCELLED,
    FinishReason.ERROR: pb.FINISH_ERROR,
    FinishReason.REPETITION: pb.FINISH_REPETITION,
}


def to_output(given: EngineCoreOutput) -> pb.Output:
    if given.finish_reason == FinishReason.ERROR and given.new_token_ids and not given.error:
        # Only a grammar fails a request with a token: all were masked, and one was taken anyway.
        problem = "no token satisfies the grammar together with the other sampling fields"
        return error_output(given.request_id, pb.Error.INVALID, problem)
    output = pb.Output(
        request_id=given.request_id,
        token_ids=given.new_token_ids,
        finish=_FINISHES[given.finish_reason],
    )
    if isinstance(given.stop_reason, int):
        output.stop_token_id = given.stop_reason
    if given.new_logprobs is not None:
        output.logprobs.extend(_logprobs(given.new_logprobs))
    if given.new_prompt_logprobs_tensors is not None:
        output.prompt_logprobs.extend(_logprobs(given.new_prompt_logprobs_tensors))
    if given.finish_reason == FinishReason.ERROR:
        is_invalid = given.error is not None and given.error.code == "validation_error"
        output.error.code = pb.Error.INVALID if is_invalid else pb.Error.INTERNAL
        output.error.message = (
            given.error.message if given.error else "the engine failed the request"
        )
    return output


def _logprobs(table: Any) -> list[pb.Logprobs]:
    rows = zip(*(column.tolist() for column in table[:3]), strict=True)
    return [pb.Logprobs(token_ids=ids, values=values, rank=rank) for ids, values, rank in rows]

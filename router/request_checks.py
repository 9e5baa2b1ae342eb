"""What the router refuses before it reads a request's tokens. Only lengths are looked at."""

from cluster_api.proto.generation_pb2 import GenerateRequest
from cluster_api.sampling import MAX_COUNTS, check_count
from router.workers.fleet import Fleet

# Each costs a worker a forward pass and a copy of the state.
MAX_CHECKPOINTS = 64
_MAX_TIMEOUT_SECONDS = 7 * 86_400
_MAX_NAME_CHARS, _MAX_GRAMMAR_CHARS = 4096, 4 << 20
# A prompt up to this length is cheap to hash, and placement refuses it if it does not fit.
_CHEAP_TOKENS = 1 << 17
_LONGEST_CONTEXT = 1 << 22  # assumed while no worker is connected


def check_request(request: GenerateRequest, fleet: Fleet) -> None:
    """Raises ValueError."""
    if bool(request.token_ids) == bool(num_bytes := len(request.packed_token_ids)):
        raise ValueError("give the prompt as either token_ids or packed_token_ids")
    if num_bytes % 4:
        raise ValueError("packed_token_ids must hold four bytes for each token")
    if not 0 <= request.timeout_seconds <= _MAX_TIMEOUT_SECONDS:
        raise ValueError(f"timeout_seconds must be from 0 to {_MAX_TIMEOUT_SECONDS}")
    sampling = request.sampling
    check_count("checkpoints", request.checkpoints, MAX_CHECKPOINTS)
    for name in ("logit_bias", "stop_token_ids"):
        check_count(name, getattr(sampling, name), MAX_COUNTS[name])
    for name in ("request_id", "session_id", "cache_salt", "traceparent"):
        if len(getattr(request, name)) > _MAX_NAME_CHARS:
            raise ValueError(f"{name} is longer than {_MAX_NAME_CHARS} characters")
    if len(sampling.json_schema) + len(sampling.regex) > _MAX_GRAMMAR_CHARS:
        raise ValueError(f"the grammar is longer than {_MAX_GRAMMAR_CHARS} characters")
    num_tokens = len(request.token_ids) + num_bytes // 4 + len(request.output_token_ids)
    if num_tokens > _CHEAP_TOKENS and num_tokens >= (longest := longest_context(fleet)):
        raise ValueError(
            f"{num_tokens} tokens leave no room in the maximum context length of {longest}"
        )


def longest_context(fleet: Fleet) -> int:
    return max((worker.hello.max_tokens for worker in fleet.connected()), default=_LONGEST_CONTEXT)

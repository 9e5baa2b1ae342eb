"""The engine request that computes a finished answer again."""

from vllm import SamplingParams
from vllm.v1.request import Request

from kv_transfer.replays import AnswerReplay

_LOWEST_PRIORITY = 1 << 31


def replay_request(replay: AnswerReplay) -> Request:
    """With the answer as prompt and one token to sample, it ends on an exact state."""
    answered = replay.request
    request = Request(
        replay.id,
        answered.all_token_ids[: replay.num_tokens],
        SamplingParams(max_tokens=1, temperature=0),
        None,
        mm_features=answered.mm_features,
        priority=_LOWEST_PRIORITY,
    )
    request.prefill_stats = None
    return request

"""The router's Prometheus metrics. Every label has a few fixed values."""

import time

from prometheus_client import Counter, Histogram

from cluster_api.proto import generation_pb2 as pb
from router.observer import LifeObserver

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)

REQUESTS = Counter("baton_requests", "Requests that ended", ["finish"])
CACHED_TOKENS = Counter("baton_cached_tokens", "Prompt tokens that nobody computed", ["source"])
MISSED_TOKENS = Counter("baton_missed_tokens", "Prompt tokens that were computed", ["reason"])
OUTPUT_TOKENS = Counter("baton_output_tokens", "Tokens sent to clients")
FIRST_TOKEN = Histogram("baton_first_token_seconds", "From arrival to a token", buckets=_SECONDS)


class RequestMeter(LifeObserver):
    def __init__(self, request: pb.GenerateRequest) -> None:
        self._num_prompt_tokens, self._arrived_at = (
            len(request.packed_token_ids) // 4,
            time.monotonic(),
        )
        self._num_output_tokens = 0

    def observe(self, output: pb.Output) -> None:
        if output.token_ids and not self._num_output_tokens:
            reuse = output.reuse
            FIRST_TOKEN.observe(time.monotonic() - self._arrived_at)
            CACHED_TOKENS.labels(pb.Reuse.Source.Name(reuse.source).lower()).inc(
                reuse.num_cached_tokens
            )
            num_missed = self._num_prompt_tokens - reuse.num_cached_tokens
            MISSED_TOKENS.labels(reuse.miss_reason or "new_tokens").inc(num_missed)
        self._num_output_tokens += len(output.token_ids)
        if output.finish:
            OUTPUT_TOKENS.inc(self._num_output_tokens)
            REQUESTS.labels(pb.Finish.Name(output.finish).removeprefix("FINISH_").lower()).inc()

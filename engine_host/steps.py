"""Measuring engine steps, from which the router calibrates its cost model."""

import time
from collections import deque
from typing import Any

from cluster_api.proto.worker_pb2 import Step


class StepMeter:
    """Wraps a scheduler's calls. Steps overlap, so each is timed from the last one's end.

    A step is launched before the last one's output is read, so a slow launch would be charged to
    the wrong step. A step therefore takes at least as long as its launch, which ends when vLLM asks
    for its grammar mask. A CPU model in this process does all its work in the launch.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._schedule, self._update = scheduler.schedule, scheduler.update_from_output
        scheduler.schedule, scheduler.update_from_output = self._on_schedule, self._on_output
        self._mask, scheduler.get_grammar_bitmask = scheduler.get_grammar_bitmask, self._on_launched
        self._in_flight: deque[tuple[float, Step]] = deque()
        self._last_end = 0.0
        self._ended: Step | None = None
        config = scheduler.vllm_config
        is_here = config.parallel_config.distributed_executor_backend == "uni"
        self._is_synchronous = is_here and config.device_config.device_type == "cpu"

    def take(self) -> Step | None:
        step, self._ended = self._ended, None
        return step if step and (step.num_prefill_tokens or step.num_decodes) else None

    def _on_schedule(self, *args: Any) -> Any:
        started, output = time.perf_counter(), self._schedule(*args)
        prefill_tokens = prefill_pairs = decodes = decode_pairs = chunks = history = 0
        for request_id, count in output.num_scheduled_tokens.items():
            if self._scheduler.turns[request_id].is_probe:
                continue
            request = self._scheduler.requests[request_id]
            end = request.num_computed_tokens
            if end - count >= max(request.num_prompt_tokens, request.num_tokens - 1):
                decodes, decode_pairs = decodes + 1, decode_pairs + end
            else:
                prefill_tokens += count
                prefill_pairs += count * (2 * end - count) // 2
                if count - len(output.scheduled_spec_decode_tokens.get(request_id, ())) > 1:
                    chunks, history = chunks + 1, history + end - count
        if output.num_scheduled_tokens:
            step = Step(
                num_prefill_tokens=prefill_tokens,
                num_prefill_pairs=prefill_pairs,
                num_decodes=decodes,
                num_decode_pairs=decode_pairs,
                num_chunks=chunks,
                num_history_tokens=history,
            )
            self._in_flight.append((started, step))
        return output

    def _on_launched(self, *args: Any, **kwargs: Any) -> Any:
        if self._in_flight:
            started, step = self._in_flight[-1]
            step.seconds = step.seconds or time.perf_counter() - started
        return self._mask(*args, **kwargs)

    def _on_output(self, output: Any, model_output: Any) -> Any:
        if output.num_scheduled_tokens:
            (started, step), now = self._in_flight.popleft(), time.perf_counter()
            if not self._is_synchronous:
                step.seconds = max(step.seconds, now - max(started, self._last_end))
            self._ended, self._last_end = step, now
        return self._update(output, model_output)

"""Measuring engine steps, from which the router calibrates its cost model."""

import time
from collections import deque
from collections.abc import Mapping, Sequence

from cluster_api.proto.worker_pb2 import Step
from engine_host.engine import EngineObserver
from kv_transfer.scheduler.manager import SnapshotManager


class StepMeter(EngineObserver):
    """Times steps, on the engine's thread. They overlap, so each is timed from the last one's end.

    A step is launched before the last one's output is read, so a slow launch would be charged to
    the wrong step. A step therefore takes at least as long as its launch. A CPU model in this
    process does all its work in the launch.
    """

    def __init__(self, snapshots: SnapshotManager, is_synchronous: bool) -> None:
        self._snapshots, self._is_synchronous = snapshots, is_synchronous
        self._in_flight: deque[tuple[float, Step]] = deque()
        self._started = self._last_end = 0.0
        self._ended: Step | None = None

    def take(self) -> Step | None:
        step, self._ended = self._ended, None
        return step if step and (step.num_prefill_tokens or step.num_decodes) else None

    def before_schedule(self) -> None:
        self._started = time.perf_counter()

    def on_scheduled(
        self, num_tokens: Mapping[str, int], drafts: Mapping[str, Sequence[int]]
    ) -> None:
        prefill_tokens = prefill_pairs = decodes = decode_pairs = chunks = history = 0
        for request_id, count in num_tokens.items():
            if self._snapshots.states[request_id].is_probe:
                continue
            request = self._snapshots.get_request(request_id)
            end = request.num_computed_tokens
            if end - count >= max(request.num_prompt_tokens, request.num_tokens - 1):
                decodes, decode_pairs = decodes + 1, decode_pairs + end
            else:
                prefill_tokens += count
                prefill_pairs += count * (2 * end - count) // 2
                if count - len(drafts.get(request_id, ())) > 1:
                    chunks, history = chunks + 1, history + end - count
        if num_tokens:
            step = Step(
                num_prefill_tokens=prefill_tokens,
                num_prefill_pairs=prefill_pairs,
                num_decodes=decodes,
                num_decode_pairs=decode_pairs,
                num_chunks=chunks,
                num_history_tokens=history,
            )
            self._in_flight.append((self._started, step))

    def on_launched(self) -> None:
        if self._in_flight:
            started, step = self._in_flight[-1]
            step.seconds = step.seconds or time.perf_counter() - started

    def on_step_ended(self, num_tokens: Mapping[str, int]) -> None:
        if num_tokens:
            (started, step), now = self._in_flight.popleft(), time.perf_counter()
            if not self._is_synchronous:
                step.seconds = max(step.seconds, now - max(started, self._last_end))
            self._ended, self._last_end = step, now

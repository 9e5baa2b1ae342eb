"""vLLM's own `vllm:` metrics, which its frontend would keep. A worker has no frontend."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import PrometheusStatLogger
from vllm.v1.metrics.stats import (
    IterationStats,
    LoRARequestStates,
    PrefillStats,
    RequestStateStats,
)

from cluster_api.proto.generation_pb2 import Reuse
from engine_host.engine import EngineObserver
from kv_transfer.scheduler.interfaces import EngineRequest, SnapshotObserver
from kv_transfer.scheduler.request_state import RequestSnapshotState

logger = logging.getLogger(__name__)


@dataclass
class _Tracked:
    state: RequestSnapshotState
    num_prompt_tokens: int
    max_tokens: int
    stats: RequestStateStats
    prefill: PrefillStats | None = None


class VllmMetrics(SnapshotObserver, EngineObserver):
    """Feeds vLLM's stat logger, on the engine's thread. vLLM's "request" is an attempt.

    Probes and replays are not counted, and a fault here never reaches the engine.
    """

    def __init__(self, vllm_config: VllmConfig) -> None:
        self._loras, self._logger = LoRARequestStates(), PrometheusStatLogger(vllm_config)
        self._logger.log_engine_initialized()
        self._tracked: dict[str, _Tracked] = {}
        self._has_failed = False

    def on_request_added(self, request: EngineRequest, state: RequestSnapshotState) -> None:
        if not (state.is_probe or state.is_replay):
            stats = RequestStateStats(arrival_time=time.time())
            tracked = _Tracked(state, request.num_tokens, request.max_tokens, stats)
            self._tracked[request.request_id] = tracked

    def on_dropped(self, request_ids: Sequence[str]) -> None:
        for request_id in request_ids:
            self._tracked.pop(request_id, None)

    def on_outputs(self, batches: Iterable[Any]) -> None:
        try:
            for batch in batches:
                self._record(batch)
        except Exception:
            # A metric is not worth an engine, which may take an hour to load again.
            if not self._has_failed:
                logger.exception("could not record vLLM's metrics")
            self._has_failed = True

    def _record(self, batch: Any) -> None:
        stats = IterationStats() if batch.outputs else None
        for output in batch.outputs:
            if tracked := self._tracked.get(output.request_id):
                if output.finish_reason is not None:
                    del self._tracked[output.request_id]
                self._count(stats, output, batch.timestamp, tracked)
        self._logger.record(batch.scheduler_stats, stats)

    def _count(self, stats: Any, output: Any, timestamp: float, tracked: _Tracked) -> None:
        is_first = tracked.prefill is None
        if tracked.prefill is None:
            tracked.prefill = output.prefill_stats = _prefill_stats(tracked)
        stats.update_from_output(output, timestamp, is_first, tracked.stats, self._loras, None)
        if output.finish_reason is not None and tracked.stats.scheduled_ts:
            stats.update_from_finished_request(
                output.finish_reason,
                output.request_id,
                tracked.num_prompt_tokens,
                tracked.max_tokens,
                tracked.stats,
                tracked.prefill.num_cached_tokens,
            )


def _prefill_stats(tracked: _Tracked) -> PrefillStats:
    """The scheduler's own are switched off, since a resumed answer's hit exceeds its prompt."""
    reuse, stats = tracked.state.reuse, PrefillStats()
    num_cached = min(reuse.num_cached_tokens, tracked.num_prompt_tokens)
    num_local = num_cached if reuse.source == Reuse.LOCAL else 0
    stats.set(tracked.num_prompt_tokens, num_local, num_cached - num_local)
    return stats

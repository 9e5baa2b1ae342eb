"""vLLM's scheduler, forwarding to the snapshot manager."""

from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from cluster_api.state_writes import WriteAbility
from kv_transfer.scheduler.interfaces import CacheSpec
from kv_transfer.scheduler.manager import SnapshotManager
from kv_transfer.vllm_adapter.blocks import VllmBlockTables
from kv_transfer.vllm_adapter.connector import SnapshotHandshakeMetadata, baton_config

_ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class SnapshotScheduler(Scheduler):
    """Translates vLLM's hooks into calls of `snapshots`, on the engine's thread.

    It decides nothing about snapshots. A request must be in `snapshots` before vLLM gets it.
    """

    def __init__(
        self,
        *args: Any,
        handshake: SnapshotHandshakeMetadata,
        write_ability: WriteAbility,
        worker_id: str,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        config, cache_config = baton_config(self.vllm_config), self.kv_cache_config
        self.tables = VllmBlockTables(
            self.kv_cache_manager, handshake.kinds, config.retention.half_life
        )
        self.num_stages: int = self.parallel_config.pipeline_parallel_size
        spec = CacheSpec(
            layout=handshake.layout,
            traits=handshake.traits,
            num_ranks=self.parallel_config.tensor_parallel_size * self.num_stages,
            page_tokens=self.block_size,
            block_bytes=int(cache_config.kv_cache_tensors[0].size // cache_config.num_blocks),
            is_speculating=self.num_spec_tokens > 0,
            host=handshake.host,
            write_ability=self.tables.fit_write_ability(write_ability),
        )
        self.snapshots = SnapshotManager(
            config, spec, self.tables.free.cache, self.tables, worker_id, lambda: len(self.running)
        )
        self.connector.bind_snapshot_manager(self.snapshots)
        self.need_mamba_block_aligned_split = True  # so that every model's chunks end at cuts

    # vLLM's hooks, in the order of a request's life.

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        was_compiling = request.status == RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
        is_ready: bool = super()._handle_blocked_waiting_request(request)
        if is_ready and was_compiling:
            # A request that continues another worker's answer brings its grammar up to date.
            self.structured_output_manager.accept_tokens(request, list(request.output_token_ids))
        return is_ready

    def _get_local_prefix_cache_hit(
        self, request: Request, max_cache_hit_length: int | None = None
    ) -> tuple[KVCacheBlocks, int, int, bool]:
        max_tokens = request.get_max_cache_hit_length(max_cache_hit_length)
        if hit := self.snapshots.look_up(request, max_tokens):
            return self.tables.as_hit(*hit), hit.num_tokens, 0, False
        return self.kv_cache_manager.empty_kv_cache_blocks, 0, 0, False

    def _mamba_block_aligned_split(
        self, request: Request, num_new_tokens: int, num_local: int = 0, num_external: int = 0
    ) -> int:
        """The lookup may have added a cut since the step was planned."""
        start = request.num_computed_tokens + num_local + num_external
        if start == 0:
            # With speculation, vLLM pads a one-token prompt with drafts and then runs it as a
            # prefill, which takes the padding into the state. A shorter chunk is not padded.
            num_new_tokens = min(num_new_tokens, request.num_tokens)
        return self.snapshots.clip_chunk(request.request_id, start, num_new_tokens)

    def _build_kv_connector_meta(self, connector: Any, output: SchedulerOutput) -> Any:
        self.snapshots.prepare_step(output.num_scheduled_tokens)
        if pinned := self.tables.add_copies_to(output):
            self._free_cow_retained_blocks(pinned, self.sched_step_seq + 1)
        return super()._build_kv_connector_meta(connector, output)

    def _free_request(self, request: Request, delay_free_blocks: bool = False) -> Any:
        self.snapshots.finish_request(
            request,
            is_answered=request.status in _ANSWERED,
            has_failed=request.status == RequestStatus.FINISHED_ERROR,
        )
        return super()._free_request(request, delay_free_blocks)

"""vLLM's scheduler, resuming from snapshots and leaving new ones behind."""

import time
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request, RequestStatus

from cluster_api.keys import floor_to_chunk, pack_tokens
from cluster_api.proto.generation_pb2 import Reuse
from cluster_api.proto.snapshot_pb2 import Offer
from kv_transfer.messages import BlockIds
from kv_transfer.replays import AnswerReplay, ReplayQueue
from kv_transfer.scheduler.cache import Match, Snapshot
from kv_transfer.scheduler.leases import Leases
from kv_transfer.scheduler.offers import OfferTracker
from kv_transfer.scheduler.pool_jobs import PoolJobScheduler
from kv_transfer.scheduler.pulls import PullTracker
from kv_transfer.scheduler.request_state import RequestSnapshotState
from kv_transfer.scheduler.retention import Reason
from kv_transfer.vllm_adapter.blocks import VllmBlockTables
from kv_transfer.vllm_adapter.connector import baton_config
from kv_transfer.vllm_adapter.replay_request import replay_request

# Resuming needs a few more blocks than starting cold. A request that an idle cache keeps turning
# away would wait forever for them, so it starts cold.
_MAX_IDLE_LOOKUPS = 3
_ANSWERED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


class SnapshotScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = baton_config(self.vllm_config)
        num_ranks, self._retention = self.parallel_config.tensor_parallel_size, config.retention
        self.tables = VllmBlockTables(self.kv_cache_manager, config.retention.half_life)
        self.cache = self.tables.free.cache
        leases = Leases(config.transfer.lease_seconds, self.tables.pin, self.tables.unpin)
        self.exports = self.connector.exports = OfferTracker(
            leases, self.tables.block_sizes, num_ranks
        )
        self.pool = self.connector.pool = PoolJobScheduler(
            config.pool, self.cache, self.tables, num_ranks
        )
        self.imports = self.connector.imports = PullTracker(
            self.tables, self.block_size, num_ranks, self.pool.on_read
        )
        self.connector.can_pin = self._can_pin
        self.replays = ReplayQueue(self.cache)
        self.is_speculating = self.num_spec_tokens > 0
        self.turns: dict[str, RequestSnapshotState] = {}
        self._sealing_step: SchedulerOutput | None = None
        self.need_mamba_block_aligned_split = True  # so that every model's chunks end at cuts

    def add_turn(self, request: Request, turn: RequestSnapshotState) -> None:
        """Call before `add_request`."""
        if overtaken := self.replays.overtake(turn.keys):
            self.finish_requests(overtaken, RequestStatus.FINISHED_ABORTED)
        self.turns[request.request_id] = turn
        if turn.pull is not None:
            self.imports.expect(request.request_id, turn)
            if turn.pull.source == Reuse.POOL and not self.pool.is_used:
                self.imports.add_offer(Offer(lease_id=request.request_id, error="no pool"))

    def export(self, lease_id: str, key: bytes) -> bool:
        """Offer a parked snapshot. False if there is none of that key."""
        snapshot = self.cache.get(key)
        if snapshot is None:
            return False
        self.cache.use(snapshot)
        rows, now = range(snapshot.num_tokens), time.monotonic()
        self.exports.offer(lease_id, key, snapshot.num_tokens, rows, snapshot.blocks, now)
        return True

    def keep(self, key: bytes, num_tokens: int) -> bool:
        """Keep a state at the end of this prefix. False if no request has that still ahead."""
        for request_id, turn in self.turns.items():
            is_ahead = self.requests[request_id].num_computed_tokens <= num_tokens < len(turn.keys)
            if is_ahead and turn.keys.at(num_tokens) == key:
                turn.cuts.setdefault(num_tokens, Reason.SHARED_PREFIX)
                return True
        return False

    def end_lease(self, lease_id: str) -> None:
        """Also stops a prefill from offering more under it."""
        self.exports.release(lease_id)
        for turn in self.turns.values():
            if turn.export_lease_id == lease_id:
                turn.export_lease_id = ""

    def start_replay(self) -> None:
        """Call before a step is planned."""
        if self.replays.is_due and self._has_time_to_spare() and (replay := self.replays.start()):
            self.turns[replay.id] = RequestSnapshotState(
                replay.keys, {replay.num_tokens: Reason.ANSWER_END}
            )
            self.add_request(replay_request(replay))

    def foresee_start(self, request: Request) -> tuple[int, BlockIds, bool]:
        """Where a waiting request would start, from which blocks, and whether it pulls first."""
        turn = self._synced_turn(request)
        match = self.cache.match(turn.keys, request.get_max_cache_hit_length(None))
        num_pulled = turn.pull.num_tokens if turn.pull else 0
        is_pulling = num_pulled > match.num_resumable_tokens
        is_pulling &= not request.skip_reading_external_kv
        if self.has_mamba_layers and not is_pulling:
            start, source = match.num_resumable_tokens, match.resumable
            return start, source.blocks if source else (), False
        rows = self.tables.rows_of(match.rows.blocks, match.num_rows) if match.rows else ()
        return num_pulled if is_pulling else match.num_rows, rows, is_pulling

    def max_chunk_tokens(self, request: Request, start: int) -> int:
        """A chunk ends at the next cut. Block edges do not matter: no state is kept at them."""
        cuts = self.turns[request.request_id].cuts
        end: int = min((cut for cut in cuts if cut > start), default=request.num_tokens)
        if self.is_replay(request) and len(self.requests) > 1:
            end = min(end, start + self._retention.replay_step_tokens)
        return min(end, int(request.num_tokens)) - start

    # vLLM's hooks, in the order of a request's life.

    def has_requests(self) -> bool:
        return self.replays.is_due or bool(super().has_requests())

    def schedule(self, *args: Any) -> SchedulerOutput:
        output = super().schedule(*args)
        if output.kv_connector_metadata.orders.seals:
            self._sealing_step = output
        return output

    def should_schedule(self) -> bool:
        """Collect a sealed offer first: behind the next step, its rows would wait that long."""
        return self._sealing_step is None and bool(super().should_schedule())

    def update_from_output(self, output: SchedulerOutput, model_output: Any) -> Any:
        # Not until the seal is answered: with speculation, only the next step brings the answer.
        if output is self._sealing_step:
            self._sealing_step = None
        return super().update_from_output(output, model_output)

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
        turn = self._synced_turn(request)
        match = self.cache.match(turn.keys, request.get_max_cache_hit_length(max_cache_hit_length))
        turn.num_idle_lookups += self.tables.num_used_blocks == 0
        if turn.num_idle_lookups > _MAX_IDLE_LOOKUPS:
            match = Match()
        num_shared = self.imports.plan(
            request.request_id, match, not request.skip_reading_external_kv
        )
        if num_shared is not None:
            snapshot, num_tokens = match.rows, num_shared
        elif self.has_mamba_layers:
            snapshot, num_tokens = match.resumable, match.num_resumable_tokens
        else:
            snapshot, num_tokens = match.rows, match.num_rows
        num_resumed = self.imports.num_planned_tokens(request.request_id) or num_tokens
        turn.note_lookup(match, num_resumed, not request.skip_reading_external_kv)
        if snapshot is None or num_tokens == 0:
            return self.kv_cache_manager.empty_kv_cache_blocks, 0, 0, False
        turn.resumed_key = snapshot.key if num_shared is None else b""
        return (
            self.tables.as_hit(snapshot.blocks, num_tokens, num_shared is None),
            num_tokens,
            0,
            False,
        )

    def _mamba_block_aligned_split(
        self, request: Request, num_new_tokens: int, num_local: int = 0, num_external: int = 0
    ) -> int:
        """The lookup may have added a cut since the step was planned."""
        start: int = request.num_computed_tokens + num_local + num_external
        cuts = self.turns[request.request_id].cuts
        if start == 0:
            # With speculation, vLLM pads a one-token prompt with drafts and then runs it as a
            # prefill, which takes the padding into the state. A shorter chunk is not padded.
            num_new_tokens = min(num_new_tokens, request.num_tokens)
        return min(
            (cut - start for cut in cuts if start < cut < start + num_new_tokens),
            default=num_new_tokens,
        )

    def _build_kv_connector_meta(self, connector: Any, output: SchedulerOutput) -> Any:
        """The step is decided, and `num_computed_tokens` still says where each request starts."""
        copied: list[Any] = []
        interval = 0 if self.is_speculating else self._retention.interval_tokens
        for request_id, num_tokens in output.num_scheduled_tokens.items():
            turn, request = self.turns[request_id], self.requests[request_id]
            start = request.num_computed_tokens
            if interval and start % interval == 0 and 0 < start <= request.num_tokens:
                self._synced_turn(request).cuts.setdefault(start, Reason.INTERVAL)
            if turn.rungs:
                turn.settle_rungs(start, start + num_tokens)
            if turn.has_started and not turn.cuts and not turn.export_lease_id:
                continue
            if not turn.has_started:
                self._note_start(request, turn)
            if start in turn.cuts:
                copied += self._keep_state(request, turn, output)
            turn.cuts = {cut: why for cut, why in turn.cuts.items() if cut > start}
            if turn.export_lease_id:
                self._offer_progress(request, turn, start + num_tokens)
        if copied:
            self._free_cow_retained_blocks(copied, self.sched_step_seq + 1)
        return super()._build_kv_connector_meta(connector, output)

    def _free_request(self, request: Request, delay_free_blocks: bool = False) -> Any:
        turn = self._synced_turn(request)
        self.imports.withdraw(request.request_id)
        if self._ends_on_exact_state(request, turn):
            num_tokens = request.num_computed_tokens
            is_answer = num_tokens > request.num_prompt_tokens
            reason = turn.cuts.get(
                num_tokens, Reason.ANSWER_END if is_answer else Reason.PROMPT_END
            )
            self._park(
                turn, num_tokens, self.tables.of_request(request.request_id, num_tokens), reason
            )
        elif request.status in _ANSWERED and self.is_speculating and not turn.is_probe:
            last = request.num_tokens - 1
            self.replays.add(AnswerReplay(turn.keys, request.num_prompt_tokens, last, request))
        if self.is_replay(request):
            self.replays.end(request.num_computed_tokens)
        del self.turns[request.request_id]
        return super()._free_request(request, delay_free_blocks)

    def _synced_turn(self, request: Request) -> RequestSnapshotState:
        turn = self.turns[request.request_id]
        if len(turn.keys) < request.num_tokens:
            turn.keys.extend(pack_tokens(request.all_token_ids[len(turn.keys) :]))
        return turn

    def is_replay(self, request: Request) -> bool:
        return self.replays.running is not None and self.replays.running.id == request.request_id

    def _has_time_to_spare(self) -> bool:
        """Nothing waits for a slot or for memory, and no prompt is being computed."""
        return (
            len(self.running) < self.max_num_active_reqs
            and all(turn.has_started or turn.pull for turn in self.turns.values())
            and not any(request.is_prefill_chunk for request in self.running)
            and self.tables.free.num_free_blocks >= self.num_spare_blocks
        )

    def _can_pin(self, snapshot: Snapshot) -> bool:
        return self.tables.num_free_without(snapshot.block_ids()) >= self.num_spare_blocks

    @property
    def num_spare_blocks(self) -> int:
        """Left free by prompts and background work, so that they preempt no stream."""
        return len(self.running) and len(self.running) + len(self.tables.is_state)

    def _note_start(self, request: Request, turn: RequestSnapshotState) -> None:
        turn.has_started, turn.num_idle_lookups = True, 0
        turn.reuse.num_cached_tokens = start = request.num_computed_tokens
        if self.is_replay(request):
            return
        if resumed := self.cache.get(turn.resumed_key):
            self.cache.use(resumed)
        is_pulled = turn.reuse.source in (Reuse.PEER, Reuse.POOL)
        turn.is_extending = resumed.reason == Reason.ANSWER_END if resumed else is_pulled
        self.cache.supersede(turn.keys, start - (start in turn.cuts))

    def _ends_on_exact_state(self, request: Request, turn: RequestSnapshotState) -> bool:
        """Whether the request's blocks hold the state after `num_computed_tokens` known tokens.

        A step in flight is counted, and everything that reads the snapshot is queued behind it.
        """
        is_speculating = self.is_speculating and request.max_tokens > 1
        return bool(
            turn.has_started
            and not turn.is_probe
            and 0 < request.num_computed_tokens <= request.num_tokens
            and request.status != RequestStatus.FINISHED_ERROR
            and not request.num_nans_in_logits
            # After a stop inside an accepted run, the count no longer describes the state.
            and not is_speculating
        )

    def _keep_state(
        self, request: Request, turn: RequestSnapshotState, output: SchedulerOutput
    ) -> list[Any]:
        """Copy the state aside before this step moves it on. Returns the blocks now pinned."""
        start = request.num_computed_tokens
        if known := self.cache.get(turn.keys.at(start)):
            if turn.cuts[start] == Reason.INTERVAL and known.reason.is_of_one_turn:
                known.reason = Reason.INTERVAL  # so that it outlasts its turn
            return []
        blocks = self.tables.of_request(request.request_id, start)
        pinned = self.tables.copy_states(blocks, output)
        if pinned or not self.has_mamba_layers:
            self._park(turn, start, blocks, turn.cuts[start])
        return pinned

    def _park(
        self, turn: RequestSnapshotState, num_tokens: int, blocks: BlockIds, reason: Reason
    ) -> None:
        snapshot = self.cache.park(turn.keys, num_tokens, blocks, reason)
        if not turn.is_probe:
            self.pool.on_parked(snapshot, time.monotonic(), turn.is_extending)

    def _offer_progress(self, request: Request, turn: RequestSnapshotState, end: int) -> None:
        """Offer what this step completes, so that the peer pulls while the rest is computed."""
        num_tokens = request.num_prompt_tokens
        end = min(end, num_tokens)  # speculation pads a one-token chunk
        rows = range(turn.num_offered_rows, end if end == num_tokens else floor_to_chunk(end))
        if not rows:
            return
        blocks = self.tables.of_request(request.request_id, rows.stop)
        if end < num_tokens:
            blocks = self.tables.rows_of(blocks, rows.stop)
        key = turn.keys.at(num_tokens)
        self.exports.offer(turn.export_lease_id, key, num_tokens, rows, blocks, time.monotonic())
        turn.num_offered_rows = rows.stop

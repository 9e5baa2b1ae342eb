"""Every decision about snapshots on one engine."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence

from cluster_api.config import Config
from cluster_api.keys import PrefixKeys, pack_tokens
from cluster_api.proto.generation_pb2 import Reuse
from cluster_api.proto.snapshot_pb2 import Offer
from cluster_api.proto.worker_pb2 import Load, PullResult, SnapshotInfo
from kv_transfer.layout import fingerprint
from kv_transfer.messages import RankJobs, RankResults
from kv_transfer.pool.directory import PoolDirectory
from kv_transfer.pool.directory_link import DirectoryLink
from kv_transfer.pool.parts import names_for
from kv_transfer.scheduler.cache import Snapshot, SnapshotCache
from kv_transfer.scheduler.changes import SnapshotChanges, list_parked, take_changes
from kv_transfer.scheduler.exports import ParkedExports
from kv_transfer.scheduler.host_tier import HostTier
from kv_transfer.scheduler.interfaces import (
    BlockTables,
    CacheSpec,
    EngineRequest,
    SnapshotObserver,
    rows_of,
)
from kv_transfer.scheduler.leases import Leases
from kv_transfer.scheduler.offers import OfferTracker
from kv_transfer.scheduler.parking import StateParker
from kv_transfer.scheduler.pool_jobs import PoolJobScheduler
from kv_transfer.scheduler.pool_policy import WriteCosts
from kv_transfer.scheduler.pool_sources import WriteSources
from kv_transfer.scheduler.pulls import PullTracker
from kv_transfer.scheduler.request_state import RequestSnapshotState
from kv_transfer.scheduler.retention import Reason
from kv_transfer.scheduler.starts import CacheHit, ExpectedStart, StartFinder


class SnapshotManager:
    """Owns an engine's parked snapshots, offers, pulls, pool jobs and each request's state.

    Only the engine's thread calls it: the scheduler and the connector within a step, and the host
    between steps. The engine's allocator evicts from `cache` when it needs a parked block.

    What must stay true:
    - A snapshot is parked only if its blocks hold the exact state after its tokens.
    - Blocks stay pinned while a peer, a pull or a pool write may read them.
    - A request is in `states` from `add_request` until `finish_request`.
    """

    def __init__(
        self,
        config: Config,
        spec: CacheSpec,
        cache: SnapshotCache,
        tables: BlockTables,
        worker_id: str,
        count_running: Callable[[], int],
    ) -> None:
        """`count_running` gives the number of requests in the engine's running batch."""
        self.spec, self.cache, self._tables = spec, cache, tables
        self._worker_id, self._count_running = worker_id, count_running
        self._retention = config.retention
        self.is_speculating = spec.is_speculating
        leases = Leases(config.transfer.lease_seconds, tables.pin, tables.unpin)
        name = fingerprint(spec.traits)
        self.offers = OfferTracker(leases, tables.block_sizes, spec.num_ranks, name)
        self.host = HostTier(config, spec, cache, tables)
        self._exports = ParkedExports(cache, self.host, self.offers)
        names = names_for(spec.layout, name)
        self.pool = PoolJobScheduler(
            config.pool,
            WriteSources(cache, tables, self.host),
            PoolDirectory(DirectoryLink(config.pool, names) if config.pool.is_used else None),
            names,
            WriteCosts(spec.layout.state_bytes(), spec.layout.row_bytes()),
            spec.num_ranks,
            worker_id,
        )
        self.pulls = PullTracker(
            tables, spec.layout, spec.page_tokens, spec.num_ranks, self.pool.on_read
        )
        self.states: dict[str, RequestSnapshotState] = {}
        """By request id, in the order of arrival."""
        self._requests: dict[str, EngineRequest] = {}
        self._starts = StartFinder(cache, tables, self.host, self.pulls)
        self._parker = StateParker(cache, tables, self.host, self.pool)
        self._observers: list[SnapshotObserver] = []

    def add_observer(self, observer: SnapshotObserver) -> None:
        self._observers.append(observer)

    # For the scheduler, in the order of a request's life.

    def add_request(self, request: EngineRequest, state: RequestSnapshotState) -> None:
        for observer in self._observers:
            observer.on_request_added(request, state)
        self.states[request.request_id], self._requests[request.request_id] = state, request
        if state.pull is not None:
            self.pulls.expect(request.request_id, state)
            if state.pull.source == Reuse.POOL and not self.pool.is_used:
                self.pulls.add_offer(Offer(lease_id=request.request_id, error="no pool"))

    def foresee_start(self, request: EngineRequest, max_tokens: int) -> ExpectedStart:
        """Where a waiting request would start if it were admitted now. It reserves nothing."""
        return self._starts.foresee(request, self._synced_state(request), max_tokens)

    def set_awaited(self, keys: Collection[bytes]) -> None:
        """The `resume_key`s of the requests that do not start in this step."""
        self.host.set_awaited(keys)

    def start_reload(self, request_id: str, key: bytes) -> None:
        """For an admitted request's `reload_key`. It may do nothing yet: ask again next step."""
        saved = self.host.cache.get(key)
        if saved and self.host.reload(saved, self.num_spare_blocks):
            self.states[request_id].num_reloads += 1

    def look_up(self, request: EngineRequest, max_tokens: int) -> CacheHit | None:
        """The parked blocks that a request starts from. Also plans its pull, if it has one."""
        return self._starts.look_up(request, self._synced_state(request), max_tokens)

    def max_chunk_tokens(self, request: EngineRequest, start: int) -> int:
        """Block edges do not matter: no state is kept at them."""
        num_tokens = self.clip_chunk(request.request_id, start, request.num_tokens - start)
        if self.states[request.request_id].is_replay and len(self.states) > 1:
            return min(num_tokens, self._retention.replay_step_tokens)
        return num_tokens

    def clip_chunk(self, request_id: str, start: int, num_tokens: int) -> int:
        """Shorten a chunk that would pass over a cut at which the pass must stop."""
        state = self.states[request_id]
        if not (state.cuts or state.rungs):
            return num_tokens
        chunk, length = range(start, start + num_tokens), self._requests[request_id].num_tokens
        return state.chunk_end(chunk, length, self.spec.write_ability) - start

    def prepare_step(self, num_scheduled_tokens: Mapping[str, int]) -> None:
        """The step is decided, and `num_computed_tokens` still says where each request starts."""
        interval = 0 if self.is_speculating else self._retention.interval_tokens
        for request_id, num_tokens in num_scheduled_tokens.items():
            state, request = self.states[request_id], self._requests[request_id]
            start = request.num_computed_tokens
            if interval and start % interval == 0 and 0 < start <= request.num_tokens:
                self._synced_state(request).cuts.setdefault(start, Reason.INTERVAL)
            if state.has_started and not (state.cuts or state.rungs or state.export_lease_id):
                continue
            chunk = range(start, start + num_tokens)
            inside = state.settle_cuts(chunk, self.spec.write_ability)
            if not state.has_started:
                self._note_start(state, start)
            self._parker.park_chunk(request_id, state, chunk, inside)
            if state.export_lease_id:
                for observer in self._observers:
                    observer.on_leased_chunk(request, state, start + num_tokens)

    def finish_request(self, request: EngineRequest, is_answered: bool, has_failed: bool) -> None:
        """Call while it still has its blocks. Parks them if they hold an exact state."""
        request_id, state = request.request_id, self._synced_state(request)
        self.pulls.withdraw(request_id)
        is_exact = not has_failed and self._ends_on_exact_state(request, state)
        if is_exact:
            num_tokens = request.num_computed_tokens
            is_answer = num_tokens > request.num_prompt_tokens
            self._parker.park_end(request_id, state, num_tokens, is_answer)
        is_answer_unparked = is_answered and self.is_speculating and not is_exact
        for observer in self._observers:
            observer.on_request_finished(request, state, is_answer_unparked)
        del self.states[request_id], self._requests[request_id]

    @property
    def num_spare_blocks(self) -> int:
        """Left free by prompts and background work, so that they preempt no stream."""
        num_running = self._count_running()
        return num_running and num_running + len(self._tables.kinds)

    @property
    def has_spare_memory(self) -> bool:
        """Whether no request waits to start, and background work would take nothing from one."""
        is_waiting = any(not (state.has_started or state.pull) for state in self.states.values())
        return not is_waiting and self._tables.num_free_without(()) >= self.num_spare_blocks

    # For the connector.

    def take_rank_jobs(self) -> RankJobs:
        pool_jobs = self.pool.take_jobs(time.monotonic(), self._can_pin)
        self._exports.tend(self.num_spare_blocks)
        jobs = RankJobs(self.offers.take_seals(), *self.pulls.take_jobs(), pool_jobs)
        jobs.host, jobs.on_host = self.host.take_jobs(), self.offers.list_host_blocks(jobs.seals)
        jobs.state_writes = self._parker.take_writes()
        return jobs

    def on_rank_results(self, of_ranks: Sequence[RankResults]) -> None:
        self.host.on_rank_results(of_ranks)
        self._exports.tend(self.num_spare_blocks)
        self.offers.on_rank_results(of_ranks)
        self.pulls.on_rank_results(of_ranks)
        self.pool.on_rank_results(of_ranks, time.monotonic())

    @property
    def has_rank_work(self) -> bool:
        """Whether the engine must step even if it has no request."""
        is_copying = self.host.is_busy or self._exports.is_waiting
        return is_copying or self.offers.is_sealing or self.pool.has_work(time.monotonic())

    # For the host and the roles.

    def count_resumable(self, keys: PrefixKeys, max_tokens: int) -> int:
        """From the cache or the host tier."""
        return self._starts.count_resumable(keys, max_tokens)

    def offer_parked(self, lease_id: str, key: bytes, num_held_rows: int = 0) -> bool:
        """False if there is no snapshot of that key. One in the host tier may have to wait."""
        return self._exports.start(lease_id, key, num_held_rows)

    def reload_ahead(self, key: bytes) -> None:
        """For a request that still queues at the router. Without room, it does nothing."""
        if (saved := self.host.cache.get(key)) and not self.cache.get(key):
            self.host.reload(saved, self.num_spare_blocks)

    def offer_rows(self, request_id: str, rows: range, num_tokens: int) -> None:
        """Offer a part of a running request's first `num_tokens`. The last part has the state."""
        state, blocks = self.states[request_id], self._tables.of_request(request_id, rows.stop)
        if rows.stop < num_tokens:
            blocks = rows_of(self._tables, blocks, rows.stop)
        key, now = state.keys.at(num_tokens), time.monotonic()
        self.offers.offer(state.export_lease_id, key, num_tokens, rows, blocks, now)

    def refuse_offer(self, lease_id: str, reason: str) -> None:
        self.offers.refuse(lease_id, reason)

    def end_lease(self, lease_id: str) -> None:
        """Also stops a prefill from offering more under it."""
        self.offers.release(lease_id)
        self._exports.cancel(lease_id)
        for state in self.states.values():
            if state.export_lease_id == lease_id:
                state.export_lease_id = ""

    def renew_lease(self, lease_id: str, now: float) -> None:
        self.offers.leases.renew(lease_id, now)

    def expire_leases(self, now: float) -> list[str]:
        return self.offers.expire(now)

    def take_offers(self) -> list[Offer]:
        return self.offers.take_offers()

    def add_peer_offer(self, offer: Offer) -> None:
        self.pulls.add_offer(offer)

    def take_pull_results(self) -> list[PullResult]:
        return self.pulls.take_results()

    def keep(self, key: bytes, num_tokens: int) -> bool:
        """Keep a state at the end of this prefix. False if no request has that still ahead."""
        for request_id, state in self.states.items():
            start = self._requests[request_id].num_computed_tokens
            if start <= num_tokens < len(state.keys) and state.keys.at(num_tokens) == key:
                state.cuts.setdefault(num_tokens, Reason.SHARED_PREFIX)
                return True
        return False

    def evict_all(self) -> None:
        """From the host tier too."""
        self.host.clear()
        for snapshot in list(self.cache):
            self.cache.evict(snapshot)

    def purge(self) -> None:
        self.evict_all()
        self.pool.purge()

    def distrust(self, worker_id: str) -> None:
        """Withdraw what that worker computed: from the pool, and from here if it is this one."""
        self.pool.distrust(worker_id)
        if worker_id == self._worker_id:
            self.evict_all()

    def flush_to_pool(self) -> bool:
        """Start writing whatever the pool lacks. True while anything is still to be written."""
        self.pool.flush()
        return self.pool.is_busy

    def take_changes(self) -> SnapshotChanges:
        return take_changes(self.cache, self.host.cache, self.pool.directory)

    def list_parked(self) -> list[SnapshotInfo]:
        return list_parked(self.cache, self.host.cache)

    def list_pooled(self) -> list[SnapshotInfo]:
        return self.pool.directory.infos()

    def get_request(self, request_id: str) -> EngineRequest:
        return self._requests[request_id]

    def num_bytes_of(self, request_id: str) -> int:
        return self._tables.num_blocks_of(request_id) * self.spec.block_bytes

    def measure_load(self, num_running: int, num_waiting: int) -> Load:
        tables, block_bytes, num_pending = self._tables, self.spec.block_bytes, 0
        for request_id, state in self.states.items():
            request = self._requests[request_id]
            if not state.has_started or request.is_prefill_chunk:
                start = state.pull.num_tokens if state.pull else request.num_computed_tokens
                num_pending += request.num_tokens - start
        return Load(
            num_running=num_running,
            num_waiting=num_waiting,
            num_pending_prefill_tokens=num_pending,
            capacity_bytes=tables.num_blocks * block_bytes,
            used_bytes=tables.num_used_blocks * block_bytes,
            parked_bytes=tables.num_parked_blocks * block_bytes,
            leased_bytes=self.offers.leases.num_blocks * block_bytes,
            quarantined_bytes=self.pulls.quarantined_bytes,
            host_capacity_bytes=self.host.capacity_bytes,
            host_used_bytes=self.host.used_bytes,
        )

    def _synced_state(self, request: EngineRequest) -> RequestSnapshotState:
        """With keys for every token that the request has by now."""
        state = self.states[request.request_id]
        if len(state.keys) < request.num_tokens:
            state.keys.extend(pack_tokens(request.all_token_ids[len(state.keys) :]))
        return state

    def _can_pin(self, snapshot: Snapshot) -> bool:
        return self._tables.num_free_without(snapshot.block_ids()) >= self.num_spare_blocks

    def _note_start(self, state: RequestSnapshotState, start: int) -> None:
        state.has_started, state.num_idle_lookups = True, 0
        state.reuse.num_cached_tokens = start
        if state.is_replay:
            return
        if resumed := self.cache.get(state.resumed_key):
            self.cache.use(resumed)
        is_pulled = state.reuse.source in (Reuse.PEER, Reuse.POOL)
        state.is_extending = resumed.reason == Reason.ANSWER_END if resumed else is_pulled
        for cache in (self.cache, self.host.cache):
            state.supersede_earlier(cache, start)

    def _ends_on_exact_state(self, request: EngineRequest, state: RequestSnapshotState) -> bool:
        """Whether the request's blocks hold the state after `num_computed_tokens` known tokens.

        A step in flight is counted, and everything that reads the snapshot is queued behind it.
        """
        return bool(
            state.has_started
            and not state.is_probe
            and 0 < request.num_computed_tokens <= request.num_tokens
            and not request.num_nans_in_logits
            # After a stop inside an accepted run, the count no longer describes the state.
            and not (self.is_speculating and request.max_tokens > 1)
        )

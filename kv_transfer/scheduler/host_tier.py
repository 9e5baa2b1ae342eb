"""The scheduler's side of the host tier: what to save, what to drop, and reloads."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from weakref import WeakSet

from cluster_api.config import Config
from kv_transfer.messages import BlockCopy, BlockIds, HostJob, HostReport, RankResults
from kv_transfer.scheduler import host_metrics as metrics
from kv_transfer.scheduler.cache import Match, Snapshot, SnapshotCache
from kv_transfer.scheduler.host_slots import HostSlots, LentSlots
from kv_transfer.scheduler.interfaces import BlockTables, CacheSpec, has_states
from kv_transfer.scheduler.request_state import RequestSnapshotState
from kv_transfer.scheduler.retention import Reason, log_worth

# Of the tier, what running turns may take, the shortest first. More would displace idle sessions.
_RUNNING_SHARE = 1 / 16


@dataclass
class _RunningCopy:
    job: HostJob
    snapshot: Snapshot
    """The tier's."""
    blocks: BlockIds
    """In the engine's cache."""
    pinned: list[int]
    is_urgent: bool = False
    reports: list[HostReport] = field(default_factory=list)


class HostTier:
    """Owns the snapshots in host memory and the running copies. For the engine's thread only.

    A snapshot is saved when it is parked, if there is room. A full tier gives up its copies of what
    the engine's cache will keep longest, and saves the coldest sessions there, so that the two
    mostly hold different sessions. A reload parks the snapshot in the engine's cache again.

    What must stay true:
    - Both ends of a copy stay pinned until every rank has answered.
    - A reloaded snapshot is parked only if every rank's checksums passed.
    - What takes many blocks at once asks `make_way` first.
    - No save takes the slots of a snapshot that a request waits to resume from.
    - A block of `cache` may be read only when `is_readable` says so.
    """

    def __init__(
        self,
        config: Config,
        spec: CacheSpec,
        parked: SnapshotCache,
        tables: BlockTables,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._spec, self._parked, self._tables = spec, parked, tables
        self._ahead_share = config.host_cache.ahead_share
        self.slots = HostSlots(spec.host.num_slots, config.host_cache.half_life_seconds, clock)
        self.cache = self.slots.cache
        self.is_used = spec.host.num_slots > 0
        self._ids = count()
        self._unsent: list[HostJob] = []
        self._running: dict[int, _RunningCopy] = {}
        self._reloads: dict[bytes, _RunningCopy] = {}
        self._unwritten: set[int] = set()
        self._at_risk: set[Snapshot] = set()
        self._awaited_keys: Collection[bytes] = ()
        self._tried: WeakSet[Snapshot] = WeakSet()
        """Each gets one urgent save, or a small tier would swap them for each other forever."""
        self._is_direct = config.host_cache.is_direct(config.transfer.protocol)
        self._lent: WeakSet[Snapshot] = WeakSet()
        self._looked_at = (0, 0, 0)
        self._slot_share_bytes = spec.host.slot_bytes // spec.host.num_sharers
        self.capacity_bytes = self.slots.num_slots * self._slot_share_bytes
        """One rank's share."""
        metrics.TIER_BYTES.labels("capacity").set(self.capacity_bytes)
        metrics.TIER_BYTES.labels("used").set_function(lambda: self.used_bytes)

    @property
    def used_bytes(self) -> int:
        return self.capacity_bytes - self.slots.num_empty * self._slot_share_bytes

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def is_readable(self, snapshot: Snapshot) -> bool:
        return self._unwritten.isdisjoint(snapshot.block_ids())

    def num_reloading_blocks(self, key: bytes) -> int:
        """The blocks of the engine's cache that a running reload of it holds, or 0."""
        return len(self._reloads[key].pinned) if key in self._reloads else 0

    def on_parked(self, snapshot: Snapshot) -> None:
        """Its blocks must be complete once the next step has run."""
        if self.is_used and not self.cache.get(snapshot.key):
            self._save(snapshot, is_urgent=False)

    def set_awaited(self, keys: Collection[bytes]) -> None:
        """Waiting requests will resume from these, which both caches therefore hold on to."""
        self._awaited_keys = keys
        self._parked.set_awaited(keys)
        self._pin_awaited()

    def find_reload(
        self, state: RequestSnapshotState, match: Match, max_tokens: int
    ) -> Snapshot | None:
        """What it has for a waiting request, beyond that one's `match` in the engine's cache."""
        if not self.is_used:
            return None
        found = self.cache.match(state.keys, max_tokens)
        num_pulled = state.pull.num_tokens if state.pull else 0
        num_resumable = max(found.num_resumable_tokens, match.num_resumable_tokens)
        if has_states(self._tables) and num_pulled <= num_resumable:
            is_longer = found.num_resumable_tokens > match.num_resumable_tokens
            saved = found.resumable if is_longer else None
        else:  # only rows are of use, and they must be most of what the reload copies
            num_gained = found.num_rows - match.num_rows
            num_copied = found.rows.num_tokens - match.num_rows if found.rows else 0
            is_worth = num_gained >= max(self._spec.page_tokens, num_copied / 2)
            saved = found.rows if is_worth else None
        return None if saved is None or self._parked.get(saved.key) else saved

    def make_way(self, num_blocks: int) -> bool:
        """Save what taking so many blocks would evict. False while they must not be taken yet.

        A save pins its blocks, so the allocator would take others, which have no copy.
        """
        self._save_ahead(num_blocks)
        if self.is_used and not self._is_saving_ahead and self._is_short_of(num_blocks):
            self._save_running()
        return not (self._is_saving_ahead and self._is_short_of(num_blocks))

    def reload(self, snapshot: Snapshot, num_spare_blocks: int) -> bool:
        """Start bringing one of `cache` back. False if that has to wait."""
        if snapshot.key in self._reloads:
            return True
        if self.cache.get(snapshot.key) is not snapshot or not self.is_readable(snapshot):
            return False
        shared = self._shared_pages(self._parked, snapshot)
        pinned = list(chain.from_iterable(shared))
        num_new = sum(map(len, snapshot.blocks)) - len(pinned)
        if self._tables.num_free_without(pinned) < num_new + num_spare_blocks:
            return False
        self._tables.pin(pinned)
        self.slots.pin(snapshot.block_ids())  # or it could be the one to make room
        is_clear = self.make_way(num_new)
        # The saves that have just begun pin blocks, and may have dropped this copy.
        is_clear &= self._tables.num_free_without(()) >= num_new + num_spare_blocks
        if not is_clear or self.cache.get(snapshot.key) is not snapshot:
            self.slots.unpin(snapshot.block_ids())
            self._tables.unpin(pinned)
            return False
        blocks = tuple(
            held + self._tables.allocate(len(ids) - len(held))
            for held, ids in zip(shared, snapshot.blocks, strict=True)
        )
        self.cache.refresh(snapshot)
        pinned = list(chain.from_iterable(blocks))
        self._reloads[snapshot.key] = self._start(False, snapshot, blocks, shared, pinned)
        return True

    def lend(self, snapshot: Snapshot, may_repeat: bool) -> LentSlots | None:
        """Pin one of `cache` for a peer to read in place. None if it should be reloaded instead.

        Only the peer would notice a damaged copy. So one that is asked for again is reloaded if
        possible, which checks it here, and brings what many want into the cache.
        """
        widths = self._spec.host.slots_per_block
        # An offer has one list of blocks for all ranks.
        is_listable = all(len(ids) <= 1 or widths[g] == 1 for g, ids in enumerate(snapshot.blocks))
        if not (self._is_direct and is_listable and self.is_readable(snapshot)):
            return None
        if snapshot.key in self._reloads or (snapshot in self._lent and not may_repeat):
            return None
        self._lent.add(snapshot)
        self.cache.use(snapshot)
        self.slots.pin(snapshot.block_ids())
        metrics.COPIES.labels("offer", "done").inc()
        copies = self.slots.locate(snapshot)
        return LentSlots(copies, lambda: self.slots.unpin(snapshot.block_ids()))

    def clear(self) -> None:
        """A reload that is running then parks nothing."""
        for snapshot in list(self.cache):
            self.cache.evict(snapshot)

    def take_jobs(self) -> list[HostJob]:
        self._save_ahead()
        jobs, self._unsent = self._unsent, []
        return jobs

    def on_rank_results(self, of_ranks: Sequence[RankResults]) -> None:
        for report in (report for results in of_ranks for report in results.host):
            running = self._running[report.job_id]
            running.reports.append(report)
            if len(running.reports) == self._spec.num_ranks:
                self._end(self._running.pop(report.job_id))
        self._save_ahead()

    @property
    def _is_saving_ahead(self) -> bool:
        return any(each.is_urgent for each in self._running.values())

    @property
    def _num_empty_blocks(self) -> int:
        tables = self._tables
        return tables.num_blocks - tables.num_used_blocks - tables.num_parked_blocks

    def _save_ahead(self, min_blocks: int = 0) -> None:
        """Save the coldest sessions, and have the engine's cache evict those first."""
        if not self.is_used or self._is_saving_ahead:
            return
        num_ahead = max(min_blocks, int(self._ahead_share * self._tables.num_blocks))
        num_wanted = num_ahead - self._num_empty_blocks
        now = self._parked.num_changes, num_wanted, self._tables.num_parked_blocks
        if now == self._looked_at:
            return
        self._looked_at = now
        coldest = self._parked.find_coldest(num_wanted, self._tables.idle_blocks)
        self._at_risk = set(coldest)
        self._save_at_risk(coldest)
        self._parked.set_expendable({each for each in coldest if self.cache.get(each.key)})

    def _save_running(self) -> None:
        """The last states within running turns, which next turns that drop an answer resume from.

        Their rows are in use, so a copy frees almost nothing, and is made only as they are to go.
        """
        running, widths = [], self._spec.host.slots_per_block
        num_slots = _RUNNING_SHARE * self.slots.num_slots
        found = self._parked.find_running(self._tables.idle_blocks)
        for snapshot in sorted(found, key=lambda each: each.num_tokens):
            num_slots -= sum(len(ids) * widths[group] for group, ids in enumerate(snapshot.blocks))
            if num_slots >= 0:
                # It brings the rows that the answer's end will need, so it is worth as much.
                snapshot.inherited_chance = Reason.ANSWER_END.chance
                running.append(snapshot)
        self._at_risk.update(running)
        self._save_at_risk(running)

    def _save_at_risk(self, snapshots: Iterable[Snapshot]) -> None:
        for snapshot in snapshots:
            self.cache.learn_from(snapshot)
            is_spent = snapshot in self._tried and snapshot not in self._parked.awaited
            if snapshot.is_superseded or is_spent or self.cache.get(snapshot.key):
                continue
            self._tried.add(snapshot)
            self._save(snapshot, is_urgent=True)

    def _is_short_of(self, num_blocks: int) -> bool:
        """Whether so many blocks could be had only by evicting what has no copy."""
        if num_blocks <= self._num_empty_blocks:
            return False
        spent = (each for each in self._parked if each.is_superseded or each in self._at_risk)
        num_freed = self._parked.count_freed_blocks(spent, self._tables.idle_blocks)
        return num_blocks > self._num_empty_blocks + num_freed

    def _save(self, source: Snapshot, is_urgent: bool) -> None:
        shared = self._shared_pages(self.cache, source)
        new = [ids[len(held) :] for ids, held in zip(source.blocks, shared, strict=True)]
        widths = self._spec.host.slots_per_block
        self.slots.pin(chain.from_iterable(shared))
        if not self._make_room(source, new, is_urgent):
            self.slots.unpin(chain.from_iterable(shared))
            return
        made = [[self.slots.allocate(widths[g]) for _ in ids] for g, ids in enumerate(new)]
        self._unwritten.update(chain.from_iterable(made))
        blocks = tuple(held + ids for held, ids in zip(shared, made, strict=True))
        saved = self.cache.park(source.keys, source.num_tokens, blocks, source.reason)
        self.cache.learn_from(source)
        self._pin_awaited()
        pinned = list(chain.from_iterable(new))
        self._tables.pin(pinned)
        self._start(True, saved, source.blocks, shared, pinned).is_urgent = is_urgent

    def _pin_awaited(self) -> None:
        before = self.cache.awaited
        self.cache.set_awaited(self._awaited_keys)
        for snapshot in self.cache.awaited - before:
            self.slots.pin(snapshot.block_ids())
        for snapshot in before - self.cache.awaited:
            self.slots.unpin(snapshot.block_ids())

    def _make_room(self, source: Snapshot, new: Sequence[list[int]], is_urgent: bool) -> bool:
        """For the blocks of `source` that the tier lacks."""
        slots, widths = self.slots, self._spec.host.slots_per_block
        num_slots = sum(len(ids) * widths[group] for group, ids in enumerate(new))
        if slots.num_empty >= num_slots:
            return True
        if slots.num_unpinned < num_slots:
            return False
        for snapshot in self._expendable(is_urgent):
            self.cache.evict(snapshot)
            if twin := self._parked.get(snapshot.key):
                self._tried.discard(twin)
            if slots.num_empty >= num_slots:
                return True
        if not is_urgent:
            return False
        worth = self._worth(source, sum(map(len, new)))
        while slots.num_empty < num_slots and self.cache.evict_one(slots, worth):
            pass
        return slots.num_empty >= num_slots

    def _worth(self, source: Snapshot, num_new_blocks: int) -> float:
        """What a copy of it would add to the tier."""
        if source in self._parked.awaited:
            return math.inf
        num_held = self.cache.match(source.keys, source.num_tokens).num_resumable_tokens
        return log_worth(source.chance, source.num_tokens - num_held, num_new_blocks)

    def _expendable(self, with_twins: bool) -> Iterable[Snapshot]:
        """What sessions have left behind, and then what the engine's cache will keep longest."""
        wanted = {*self._reloads, *self._awaited_keys}
        idle = [each for each in self.cache if each.key not in wanted]
        yield from sorted((each for each in idle if each.is_superseded), key=lambda s: s.rank)
        if with_twins:
            pairs = [(self._parked.get(each.key), each) for each in idle if not each.is_superseded]
            safe = [
                (twin.used_at, each) for twin, each in pairs if twin and twin not in self._at_risk
            ]
            yield from (each for _, each in sorted(safe, key=lambda pair: pair[0], reverse=True))
            # A rung that the cache has evicted would keep its session's rows in both places.
            # The preamble's have few rows, and are all that a rewritten history finds.
            rungs = [each for twin, each in pairs if not twin and each.reason == Reason.INTERVAL]
            for rung in sorted(rungs, key=lambda each: each.num_tokens, reverse=True):
                match = self._parked.match(rung.keys, len(rung.keys))
                if match.num_rows >= rung.num_tokens and match.rows not in self._at_risk:
                    yield rung

    def _shared_pages(self, cache: SnapshotCache, snapshot: Snapshot) -> BlockIds:
        """The whole pages of its rows that `cache` has."""
        match, tables = cache.match(snapshot.keys, snapshot.num_tokens), self._tables
        return tuple(
            match.rows.blocks[group][: match.num_rows // size]
            if match.rows and tables.kinds[group].is_prefix
            else []
            for group, size in enumerate(tables.block_sizes)
        )

    def _start(
        self, is_save: bool, saved: Snapshot, blocks: BlockIds, shared: BlockIds, pinned: list[int]
    ) -> _RunningCopy:
        copies = [
            BlockCopy(group, page, blocks[group][page], ids[page], self.slots.slots_of[ids[page]])
            for group, ids in enumerate(saved.blocks)
            for page in range(len(shared[group]), len(ids))
        ]
        job = HostJob(next(self._ids), is_save, saved.num_tokens, blocks, copies)
        self._unsent.append(job)
        running = self._running[job.id] = _RunningCopy(job, saved, blocks, pinned)
        return running

    def _end(self, running: _RunningCopy) -> None:
        job, saved, reports = running.job, running.snapshot, running.reports
        bad = {block for report in reports for block in report.bad_blocks}
        kind = "save" if job.is_save else "reload"
        metrics.COPIES.labels(kind, "failed" if bad else "done").inc()
        metrics.BYTES.labels(kind).inc(sum(report.moved_bytes for report in reports))
        if bad:
            for snapshot in [each for each in self.cache if not bad.isdisjoint(each.block_ids())]:
                self.cache.evict(snapshot)
        if job.is_save:
            self._unwritten.difference_update(copy.host_block for copy in job.copies)
        else:
            del self._reloads[saved.key]
            if self.cache.get(saved.key) is saved:
                self._parked.park(saved.keys, saved.num_tokens, running.blocks, saved.reason)
                self._parked.learn_from(saved)
                metrics.RELOAD_SECONDS.observe(max(report.seconds for report in reports))
        self.slots.unpin(saved.block_ids())
        self._tables.unpin(running.pinned)

"""The scheduler's side of the pool: what to write and when, and what the ranks made of it."""

import heapq
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from cluster_api.config.pool import PoolConfig
from cluster_api.proto.worker_pb2 import PullResult
from kv_transfer.messages import Distrust, PoolJob, PoolReport, PoolWrite, Purge, RankResults
from kv_transfer.pool import metrics
from kv_transfer.pool.directory import PoolDirectory
from kv_transfer.pool.names import ChainLink
from kv_transfer.pool.objects import StoreOutcome
from kv_transfer.scheduler.cache import Snapshot, SnapshotCache
from kv_transfer.scheduler.interfaces import BlockTables
from kv_transfer.scheduler.retention import Reason

# A shared prefix waits only so that its write does not compete with the handoff.
_HANDOFF_SECONDS = 0.5
_RETRY_SECONDS = 1.0
_MAX_TRIES = 3
_MAX_RUNNING = 2
_MAX_WAITING = 4096


class _Waiting(NamedTuple):
    due_at: float
    key: bytes
    num_tries: int = 0


@dataclass
class _Running:
    job: PoolJob
    num_tries: int = 0
    reports: list[PoolReport] = field(default_factory=list)


class PoolJobScheduler:
    """Owns the writes, purges and distrusts that are due or running. For the engine's thread only.

    A snapshot is pinned only while it is being written: one evicted before that is skipped. It
    enters the directory only once every rank has written its share.
    """

    def __init__(
        self,
        config: PoolConfig,
        cache: SnapshotCache,
        pins: BlockTables,
        num_ranks: int,
        writer: str,
    ) -> None:
        self._config, self._cache, self._pins, self._num_ranks = config, cache, pins, num_ranks
        self.is_used, self.directory = config.is_used, PoolDirectory()
        self._writer = writer
        """This worker's id, by which what it wrote can be distrusted."""
        self._ids = count()
        self._waiting: list[_Waiting] = []
        self._chores: list[tuple[float, Purge | Distrust]] = []
        self._running: dict[int, _Running] = {}
        self._flushed: set[bytes] = set()
        if self.is_used:
            metrics.watch(self.directory)

    @property
    def is_busy(self) -> bool:
        """Whether anything is still to be written, and can be."""
        return self.has_work(math.inf)

    def has_work(self, now: float) -> bool:
        due = (queue[0][0] <= now for queue in (self._waiting, self._chores) if queue)
        return bool(self._running) or (self.directory.is_up and any(due))

    def on_parked(self, snapshot: Snapshot, now: float, is_session_extending: bool) -> None:
        """A session that extends its answers needs no other state of a turn in the pool."""
        reason, parent = snapshot.reason, snapshot.parent
        if reason in (Reason.CHECKPOINT, Reason.SHARED_PREFIX):
            self._queue(snapshot, now + min(_HANDOFF_SECONDS, self._config.idle_seconds))
        elif reason == Reason.ANSWER_END or (reason.is_of_one_turn and not is_session_extending):
            is_after_history = parent is not None and parent.reason == Reason.HISTORY_END
            if not (reason == Reason.PROMPT_END and is_after_history):
                self._queue(snapshot, now + self._config.idle_seconds)

    def flush(self) -> None:
        """Write now whatever the pool lacks, the most valuable first. It may be called again."""
        fresh = [snapshot for snapshot in self._cache if snapshot.key not in self._flushed]
        keys = {snapshot.key for snapshot in fresh}
        self._waiting = sorted(each for each in self._waiting if each.key not in keys)
        fresh.sort(key=lambda each: (each.reason == Reason.ANSWER_END, each.rank), reverse=True)
        for position, snapshot in enumerate(fresh[: _MAX_WAITING // 2]):
            if not snapshot.is_superseded and snapshot.key not in self.directory.entries:
                self._queue(snapshot, position - _MAX_WAITING)
        self._flushed = {snapshot.key for snapshot in self._cache}

    def purge(self) -> None:
        self._waiting = []
        self._add_chore(Purge(next(self._ids)))
        self._forget_all(time.monotonic())

    def distrust(self, writer: str) -> None:
        self._add_chore(Distrust(next(self._ids), writer))

    def take_jobs(self, now: float, can_pin: Callable[[Snapshot], bool]) -> list[PoolJob]:
        started: list[_Running] = []
        while self.directory.is_up and self._chores and self._chores[0][0] <= now:
            chore = self._chores.pop(0)[1]
            if isinstance(chore, Distrust):
                chore = replace(chore, entries=list(self.directory.entries.values()))
            started.append(_Running(chore))
        while self.directory.is_up and self._waiting and self._waiting[0].due_at <= now:
            if len(self._running) + len(started) >= _MAX_RUNNING:
                break
            waiting = heapq.heappop(self._waiting)
            snapshot = self._cache.get(waiting.key)
            if snapshot is None or snapshot.is_superseded:
                metrics.WRITES.labels("dropped").inc()
            elif can_pin(snapshot):
                self._pins.pin(snapshot.block_ids())
                place = snapshot.key, snapshot.num_tokens, snapshot.chain, snapshot.blocks
                job = PoolWrite(next(self._ids), *place, self._writer)
                started.append(_Running(job, waiting.num_tries))
            else:
                heapq.heappush(self._waiting, waiting._replace(due_at=now + _RETRY_SECONDS))
        self._running |= {running.job.id: running for running in started}
        return [running.job for running in started]

    def on_rank_results(self, of_ranks: Sequence[RankResults], now: float) -> None:
        for report in (report for results in of_ranks for report in results.pool):
            running = self._running[report.job_id]
            running.reports.append(report)
            if len(running.reports) == self._num_ranks:
                self._end(self._running.pop(report.job_id), now)

    def on_read(self, key: bytes, result: PullResult) -> None:
        """A pull from the pool has ended."""
        if result.outcome == PullResult.PULLED:
            metrics.READS.labels("hit").inc()
            metrics.BYTES.labels("read").inc(result.moved_bytes)
        elif result.error in {outcome.value for outcome in StoreOutcome}:
            metrics.READS.labels(result.error).inc()
            self.directory.remove(key, time.monotonic())

    def _end(self, running: _Running, now: float) -> None:
        job, has_failed = running.job, any(report.error for report in running.reports)
        if not isinstance(job, PoolWrite):
            if has_failed:  # a purge or a distrust must hold, however long the pool is away
                self._chores.append((now + _RETRY_SECONDS, job))
            elif isinstance(job, Purge):
                self._forget_all(now)
            return
        self._pins.unpin(block for group in job.blocks for block in group)
        metrics.BYTES.labels("written").inc(sum(each.moved_bytes for each in running.reports))
        metrics.WRITES.labels("failed" if has_failed else "written").inc()
        if not has_failed:
            self.directory.add(ChainLink(job.num_tokens, job.key, job.chain[-1]), now)
        elif running.num_tries + 1 < _MAX_TRIES:
            again = _Waiting(now + _RETRY_SECONDS, job.key, running.num_tries + 1)
            heapq.heappush(self._waiting, again)

    def _queue(self, snapshot: Snapshot, due_at: float) -> None:
        if not self.is_used or snapshot.num_tokens < self._config.min_tokens:
            return
        if len(self._waiting) >= _MAX_WAITING:
            heapq.heappop(self._waiting)
            metrics.WRITES.labels("dropped").inc()
        heapq.heappush(self._waiting, _Waiting(due_at, snapshot.key))

    def _add_chore(self, chore: Purge | Distrust) -> None:
        if self.is_used:
            self._chores.insert(0, (0.0, chore))

    def _forget_all(self, now: float) -> None:
        for key in list(self.directory.entries):
            self.directory.remove(key, now)

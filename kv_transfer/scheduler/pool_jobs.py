"""The scheduler's side of the pool: the jobs that are due, and what the ranks made of them."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

from cluster_api.config.pool import PoolConfig
from cluster_api.keys import PrefixKeys
from cluster_api.proto.worker_pb2 import PullResult
from kv_transfer.messages import (
    Distrust,
    PoolJob,
    PoolReport,
    PoolWrite,
    Purge,
    RankResults,
    Remove,
)
from kv_transfer.pool import metrics
from kv_transfer.pool.directory import PoolDirectory
from kv_transfer.pool.names import MARKER, ChainLink, ObjectNames, PooledSnapshot
from kv_transfer.pool.objects import StoreOutcome
from kv_transfer.scheduler.cache import Snapshot
from kv_transfer.scheduler.pool_policy import WriteCosts, is_answer_within, link_at, superseded_by
from kv_transfer.scheduler.pool_sources import PinnedSource, WriteSources
from kv_transfer.scheduler.request_state import RequestSnapshotState
from kv_transfer.scheduler.retention import Reason

# A shared prefix waits only so that its write does not compete with the handoff.
_HANDOFF_SECONDS = 0.5
_RETRY_SECONDS = 1.0
_SAVE_SECONDS = 0.05
_MAX_TRIES = 3
_MAX_RUNNING = 2
_MAX_WAITING = 4096
_MIN_TURNS_KEPT = 64


class _Waiting(NamedTuple):
    due_at: float
    key: bytes
    num_tries: int = 0


class _Turn(NamedTuple):
    """Of a state that serves one turn of one session."""

    entry: PooledSnapshot
    keys: PrefixKeys
    follows_rewrite: bool
    """The pool had earlier turns of the session, and none of their answers leads to this one."""


@dataclass
class _Running:
    job: PoolJob
    num_tries: int = 0
    source: PinnedSource | None = None
    turn: _Turn | None = None
    reports: list[PoolReport] = field(default_factory=list)


class PoolJobScheduler:
    """Owns the writes, removals, purges and distrusts that are due or running.

    For the engine's thread only. What must stay true:
    - A snapshot is pinned only while it is being written; one that no tier has by then is skipped.
    - It enters the directory only once every rank has written its share.
    - Only then are the states that it supersedes removed.
    """

    def __init__(
        self,
        config: PoolConfig,
        sources: WriteSources,
        directory: PoolDirectory,
        names: ObjectNames,
        costs: WriteCosts,
        num_ranks: int,
        writer: str,
    ) -> None:
        self._config, self._sources, self._names = config, sources, names
        self.is_used, self.directory, self.costs = config.is_used, directory, costs
        self._num_ranks, self._writer = num_ranks, writer
        """This worker's id, by which what it wrote can be distrusted."""
        self._ids = count()
        self._waiting: list[_Waiting] = []
        self._chores: list[tuple[float, Purge | Distrust | Remove]] = []
        self._running: dict[int, _Running] = {}
        self._flushed: set[bytes] = set()
        self._turns: dict[bytes, _Turn] = {}
        self._max_turns = _MIN_TURNS_KEPT
        self._written: deque[tuple[float, _Turn]] = deque()
        """To be looked at again, once the directory has told of all that came before them."""
        if self.is_used:
            metrics.watch(self.directory)

    @property
    def is_busy(self) -> bool:
        """Whether anything is still to be written, and can be."""
        return self._has_jobs(math.inf)

    def has_work(self, now: float) -> bool:
        return self._has_jobs(now) or bool(self._written and self._written[0][0] <= now)

    def on_parked(self, snapshot: Snapshot, now: float, state: RequestSnapshotState) -> None:
        if not self.is_used:
            return
        delay = min(_HANDOFF_SECONDS, self._config.idle_seconds)
        if snapshot.reason.is_of_one_turn:
            turn, delay = self._note_turn(snapshot, state), self._config.idle_seconds
            if not self._serves_next_turn(snapshot, turn, state):
                return
        elif snapshot.reason.is_rung or self._is_within_a_session(snapshot, state):
            return
        pooled = self.directory.longest_prefix(state.keys, snapshot.num_tokens - 1)
        extra = self.costs.extra_wait_seconds(
            snapshot.num_tokens, pooled.end.num_tokens if pooled else 0
        )
        if extra is not None:
            self._queue(snapshot, now + delay + extra * snapshot.reason.is_of_one_turn)

    def flush(self) -> None:
        """Write now what the pool lacks of both tiers, answers first. It may be called again."""
        held = self._sources.list_held()
        fresh = [snapshot for snapshot in held if snapshot.key not in self._flushed]
        keys = {snapshot.key for snapshot in fresh}
        self._waiting = sorted(each for each in self._waiting if each.key not in keys)
        lacking = [s for s in fresh if s.key not in self.directory.entries and _outlasts_drain(s)]
        lacking.sort(key=lambda each: each.reason != Reason.ANSWER_END)
        for position, snapshot in enumerate(lacking[: _MAX_WAITING // 2]):
            self._queue(snapshot, position - _MAX_WAITING)
        self._flushed = {snapshot.key for snapshot in held}

    def purge(self) -> None:
        self._waiting = []
        self._add_chore(Purge(next(self._ids)))
        self._forget_all()

    def distrust(self, writer: str) -> None:
        self._add_chore(Distrust(next(self._ids), writer))

    def take_jobs(self, now: float, can_pin: Callable[[Snapshot], bool]) -> list[PoolJob]:
        """`can_pin` is asked of a snapshot that would be written from the engine's cache."""
        while self._written and self._written[0][0] <= now:
            self._remove_superseded(self._written.popleft()[1])
        started: list[_Running] = []
        while self.directory.is_up and self._chores and self._chores[0][0] <= now:
            chore = self._chores.pop(0)[1]
            if isinstance(chore, Distrust):
                entries = self.directory.entries.values()
                markers = [self._names.in_format(e.version).of(MARKER, e.end) for e in entries]
                chore = replace(chore, markers=markers)
            started.append(_Running(chore))
        while self.directory.is_up and self._waiting and self._waiting[0].due_at <= now:
            if len(self._running) + len(started) >= _MAX_RUNNING:
                break
            waiting = heapq.heappop(self._waiting)
            snapshot = self._sources.get(waiting.key)
            if snapshot is None or _has_moved_on(snapshot, is_flush=waiting.due_at < 0):
                metrics.WRITES.labels("dropped").inc()
            elif self._sources.is_being_saved(waiting.key):
                heapq.heappush(self._waiting, waiting._replace(due_at=now + _SAVE_SECONDS))
            elif source := self._sources.pin(waiting.key, can_pin):
                started.append(self._start_write(source, waiting.num_tries))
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
            if self.directory.is_up:  # or else the read says nothing about this entry
                self.directory.change({key: None})

    def _has_jobs(self, now: float) -> bool:
        due = (queue[0][0] <= now for queue in (self._waiting, self._chores) if queue)
        return bool(self._running) or (self.directory.is_up and any(due))

    def _note_turn(self, snapshot: Snapshot, state: RequestSnapshotState) -> _Turn:
        if len(self._turns) >= self._max_turns:
            self._turns = {key: t for key, t in self._turns.items() if self._sources.get(key)}
            self._max_turns = max(_MIN_TURNS_KEPT, 2 * len(self._turns))
        length, is_answer = snapshot.num_tokens, snapshot.reason == Reason.ANSWER_END
        history = link_at(state.keys, min(state.num_history_tokens or length, length))
        entry = PooledSnapshot(link_at(state.keys, length), history=history, is_answer=is_answer)
        earlier = self.directory.turns_within(state.keys, history.num_tokens - 1)
        are_kept = [is_answer_within(each, state.keys, history.num_tokens) for each in earlier]
        follows_rewrite = bool(are_kept) and not any(are_kept)
        turn = self._turns[snapshot.key] = _Turn(entry, state.keys, follows_rewrite)
        return turn

    def _is_within_a_session(self, snapshot: Snapshot, state: RequestSnapshotState) -> bool:
        """A prefix that a turn shares with its own rewritten answer is of no use to others."""
        earlier = self.directory.turns_within(state.keys, snapshot.num_tokens)
        is_later_turn = state.resumed_key in self._turns or any(earlier)
        return snapshot.reason == Reason.SHARED_PREFIX and is_later_turn

    def _serves_next_turn(
        self, snapshot: Snapshot, turn: _Turn, state: RequestSnapshotState
    ) -> bool:
        """A session is taken to go on as it last did: from its answer, or from its history."""
        assert turn.entry.history is not None
        length = turn.entry.history.num_tokens
        earlier = self.directory.turns_within(turn.keys, length - 1)
        is_extending = state.is_extending or any(
            is_answer_within(entry, turn.keys, length) for entry in earlier
        )
        if snapshot.reason == Reason.ANSWER_END:
            resumed = self._turns.get(state.resumed_key)
            is_new_turn = resumed is not None and resumed.entry.history != turn.entry.history
            return is_extending or not is_new_turn or snapshot.parent is None
        parent = snapshot.parent
        is_after_history = parent is not None and parent.reason == Reason.HISTORY_END
        is_prompt_end = snapshot.reason in (Reason.PROMPT_END, Reason.HANDED_OFF)
        return not (is_extending or (is_prompt_end and is_after_history))

    def _start_write(self, source: PinnedSource, num_tries: int) -> _Running:
        snapshot = source.snapshot
        turn = self._turns.get(snapshot.key)
        end = ChainLink(snapshot.num_tokens, snapshot.key, snapshot.chain[-1])
        labels = self._names.of_labels(turn.entry if turn else PooledSnapshot(end))
        place = snapshot.key, snapshot.num_tokens, snapshot.chain, snapshot.blocks
        job = PoolWrite(next(self._ids), *place, self._writer, labels, source.on_host)
        return _Running(job, num_tries, source, turn)

    def _end(self, running: _Running, now: float) -> None:
        job, has_failed = running.job, any(report.error for report in running.reports)
        if not isinstance(job, PoolWrite):
            if has_failed:  # a purge or a distrust must hold, however long the pool is away
                self._chores.append((now + _RETRY_SECONDS, job))
            elif isinstance(job, Purge):
                self._forget_all()
            return
        assert running.source is not None
        is_damaged = any(each.error == StoreOutcome.REJECTED.value for each in running.reports)
        self._sources.unpin(running.source, is_damaged)
        moved_bytes = sum(each.moved_bytes for each in running.reports)
        metrics.BYTES.labels("written").inc(moved_bytes)
        metrics.WRITES.labels("failed" if has_failed else "written").inc()
        if not has_failed:
            self.costs.on_write(moved_bytes, max(each.seconds for each in running.reports))
            self._on_written(job, running.turn, now)
        elif running.num_tries + 1 < _MAX_TRIES:
            again = _Waiting(now + _RETRY_SECONDS, job.key, running.num_tries + 1)
            heapq.heappush(self._waiting, again)

    def _on_written(self, job: PoolWrite, turn: _Turn | None, now: float) -> None:
        end = ChainLink(job.num_tokens, job.key, job.chain[-1])
        self.directory.change({job.key: turn.entry if turn else PooledSnapshot(end)})
        if turn:
            self._remove_superseded(turn)
            self._written.append((now + 2 * self._config.list_seconds, turn))

    def _remove_superseded(self, turn: _Turn) -> None:
        entry, keys, follows_rewrite = turn
        if entry.history is None or entry.end.key not in self.directory.entries:
            return
        turns = list(self.directory.turns_within(keys, entry.history.num_tokens))
        spent = superseded_by(entry, keys, turns)
        # After a handoff, this worker could not know that the prefill worker writes the history.
        has_history = any(not each.is_answer and each.history == entry.history for each in turns)
        if follows_rewrite and entry.is_answer and has_history:
            spent.append(entry)
        for old in spent:
            if not self._sources.is_branch_point(old.end.key):
                self._remove(old, keys)

    def _remove(self, entry: PooledSnapshot, keys: PrefixKeys) -> None:
        """`keys` are its successor's. Rows that those do not name are left to age out."""
        span = self._names.span_tokens
        last_span = keys.at(min(entry.end.num_tokens, len(keys)) // span * span)
        self._add_chore(Remove(next(self._ids), self._names.of_unshared(entry, last_span)))
        self.directory.change({entry.end.key: None})
        metrics.SUPERSEDED.inc()

    def _queue(self, snapshot: Snapshot, due_at: float) -> None:
        if not self.is_used or snapshot.num_tokens < self._config.min_tokens:
            return
        if len(self._waiting) >= _MAX_WAITING:
            heapq.heappop(self._waiting)
            metrics.WRITES.labels("dropped").inc()
        heapq.heappush(self._waiting, _Waiting(due_at, snapshot.key))

    def _add_chore(self, chore: Purge | Distrust | Remove) -> None:
        if self.is_used:
            self._chores.insert(0, (0.0, chore))

    def _forget_all(self) -> None:
        self.directory.change(dict.fromkeys(self.directory.entries))


def _outlasts_drain(snapshot: Snapshot) -> bool:
    """Nothing would ever supersede a session's rungs in the pool, and each is a whole state."""
    is_rung = snapshot.reason.is_rung and bool(snapshot.children)
    return not (snapshot.is_superseded or (is_rung and snapshot.num_uses < 2))


def _has_moved_on(snapshot: Snapshot, is_flush: bool) -> bool:
    """An answer that was used once, and not superseded here, has gone on at a peer."""
    is_at_peer = snapshot.reason == Reason.ANSWER_END and snapshot.num_uses == 1
    return snapshot.is_superseded or (is_at_peer and not is_flush)

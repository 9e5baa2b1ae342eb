"""The scheduler's side of pulling.

expected --plan--> planned --start--> running --every rank has answered--> a PullResult
    |  ^______________|  (memory was short: planned again at the next step)
    +--> a PullResult at once, if it is unneeded or withdrawn before it starts
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from cluster_api.keys import CHUNK_TOKENS, floor_to_chunk
from cluster_api.proto.generation_pb2 import Reuse
from cluster_api.proto.snapshot_pb2 import Offer
from cluster_api.proto.worker_pb2 import Export, PullResult
from kv_transfer.layout import Layout
from kv_transfer.messages import WITHDRAWN, BlockIds, PullJob, PullReport, RankResults
from kv_transfer.scheduler.cache import Match
from kv_transfer.scheduler.interfaces import BlockTables
from kv_transfer.scheduler.request_state import MissReason, RequestSnapshotState


@dataclass
class _TrackedPull:
    state: RequestSnapshotState
    num_tokens: int
    source: "Reuse.Source.ValueType"
    offers: list[Offer] = field(default_factory=list)
    """Not yet passed to the ranks."""
    held: BlockIds = ()
    copied: range | None = None
    """Set by a plan."""
    pinned: list[int] = field(default_factory=list)
    is_running: bool = False
    has_first_part: bool = False
    has_asked: bool = False
    """For rows that the source left out, since the router took them to be here."""
    reports: list[PullReport] = field(default_factory=list)


class PullTracker:
    """Owns each request's pull, from its arrival to its result. For the engine's thread only.

    Every expected pull gives exactly one result. One that has started ends only when every rank
    has answered, since until then a rank may still write to its blocks.
    """

    def __init__(
        self,
        tables: BlockTables,
        layout: Layout,
        page_tokens: int,
        num_ranks: int,
        on_pool_read: Callable[[bytes, PullResult], None],
    ) -> None:
        self._layout, self._on_pool_read = layout, on_pool_read
        self._tables, self._page_tokens, self._num_ranks = tables, page_tokens, num_ranks
        self._pulls: dict[str, _TrackedPull] = {}
        self._jobs: list[PullJob] = []
        self._results: list[PullResult] = []
        self._wanted: list[Export] = []
        self.quarantined_bytes = 0

    @property
    def num_running(self) -> int:
        return sum(entry.is_running for entry in self._pulls.values())

    def is_expected(self, attempt_id: str) -> bool:
        return attempt_id in self._pulls

    def expect(self, attempt_id: str, state: RequestSnapshotState) -> None:
        assert state.pull is not None
        self._pulls[attempt_id] = _TrackedPull(state, state.pull.num_tokens, state.pull.source)

    def add_offer(self, offer: Offer) -> None:
        entry = self._pulls.get(offer.lease_id)
        if entry and offer.error and not entry.is_running:
            self._end(PullResult(attempt_id=offer.lease_id, error=offer.error))
        elif entry:
            entry.offers.append(offer)

    def progress(self, attempt_id: str) -> tuple[int, int]:
        """Of a pull that has not started: the rows not offered yet, and the largest part so far."""
        entry = self._pulls[attempt_id]
        parts = [offer.end_row - offer.first_row for offer in entry.offers]
        end = max((offer.end_row for offer in entry.offers), default=0)
        num_unoffered = 0 if entry.source == Reuse.POOL else entry.num_tokens - end
        return num_unoffered, max(parts, default=0)

    def withdraw(self, attempt_id: str) -> None:
        self.add_offer(Offer(lease_id=attempt_id, error=WITHDRAWN))

    def plan(self, attempt_id: str, match: Match, can_pull: bool) -> int | None:
        """The rows to share with `match.rows`, in whole pages, or None if there is no pull."""
        entry = self._pulls.get(attempt_id)
        if entry is None:
            return None
        if not can_pull or match.num_resumable_tokens >= entry.num_tokens:
            self._end(PullResult(attempt_id=attempt_id, outcome=PullResult.UNNEEDED))
            return None
        # vLLM loads only into pages of the request's own, and wants at least one token to load.
        num_held = floor_to_chunk(min(match.num_rows, entry.num_tokens))
        num_shared = min(num_held, entry.num_tokens - 1) // self._page_tokens * self._page_tokens
        entry.held = match.rows.blocks if match.rows else ()
        entry.copied = range(num_shared, num_held)
        self._unpin(entry)
        # Or the allocation that follows could evict the very pages that are to be copied.
        groups = zip(entry.held, self._tables.block_sizes, self._tables.kinds, strict=False)
        for ids, size, kind in groups:
            if kind.is_prefix and entry.copied:
                entry.pinned += ids[num_shared // size : -(-num_held // size)]
        self._tables.pin(entry.pinned)
        return num_shared

    def num_planned_tokens(self, attempt_id: str) -> int:
        entry = self._pulls.get(attempt_id)
        return entry.num_tokens if entry and entry.copied is not None else 0

    def start(self, attempt_id: str) -> None:
        """Call once the request has its blocks."""
        entry = self._pulls[attempt_id]
        assert entry.copied is not None
        entry.is_running = True
        blocks = self._tables.of_request(attempt_id, entry.num_tokens)
        key = entry.state.keys.at(entry.num_tokens)
        num_links = entry.num_tokens // CHUNK_TOKENS + 1 if entry.source == Reuse.POOL else 0
        chain = entry.state.keys.chain[:num_links]
        self._jobs.append(
            PullJob(attempt_id, key, entry.num_tokens, blocks, entry.held, entry.copied, chain)
        )

    def take_jobs(self) -> tuple[list[PullJob], list[Offer]]:
        jobs, self._jobs, offers = self._jobs, [], []
        for attempt_id, entry in self._pulls.items():
            if not entry.is_running:
                self._unpin(entry)
            elif entry.offers and (entry.has_first_part or self._find_first_part(attempt_id)):
                offers += entry.offers
                entry.offers = []
        return jobs, offers

    def take_wanted_rows(self) -> list[Export]:
        wanted, self._wanted = self._wanted, []
        return wanted

    def on_rank_results(self, of_ranks: Sequence[RankResults]) -> None:
        if of_ranks:
            self.quarantined_bytes = sum(results.quarantined_bytes for results in of_ranks)
        for report in (report for results in of_ranks for report in results.pulls):
            reports = self._pulls[report.attempt_id].reports
            reports.append(report)
            if len(reports) == self._num_ranks:
                errors = {each.error for each in reports}
                error = max(errors - {WITHDRAWN}, default="") or max(errors)
                result = PullResult(
                    attempt_id=report.attempt_id,
                    outcome=PullResult.FAILED if error else PullResult.PULLED,
                    error=error,
                    moved_bytes=sum(each.moved_bytes for each in reports),
                    seconds=max(each.seconds for each in reports),
                )
                self._end(result)

    def take_results(self) -> list[PullResult]:
        results, self._results = self._results, []
        return results

    def _find_first_part(self, attempt_id: str) -> bool:
        """If the offers begin beyond the rows that are here, ask the source for those between."""
        entry = self._pulls[attempt_id]
        assert entry.copied is not None
        entry.offers.sort(key=lambda offer: offer.first_row)  # an error has row 0
        entry.has_first_part = entry.offers[0].first_row <= entry.copied.stop
        if not (entry.has_first_part or entry.has_asked):
            entry.has_asked = True
            self._wanted.append(Export(lease_id=attempt_id, num_held_rows=entry.copied.stop))
        return entry.has_first_part

    def _unpin(self, entry: _TrackedPull) -> None:
        self._tables.unpin(entry.pinned)
        entry.pinned = []

    def _end(self, result: PullResult) -> None:
        entry = self._pulls.pop(result.attempt_id)
        self._unpin(entry)
        if result.error == WITHDRAWN:  # or clients that cancel would set off the alert on pulls
            result.outcome, result.error = PullResult.UNNEEDED, ""
        entry.state.pull, is_pool = None, entry.source == Reuse.POOL
        entry.state.reuse.moved_bytes = result.moved_bytes
        if result.outcome == PullResult.PULLED:
            entry.state.reuse.source = entry.source
            assert entry.copied is not None
            result.snapshot_bytes = self._layout.snapshot_bytes(entry.num_tokens, entry.copied.stop)
        elif result.outcome == PullResult.FAILED:
            entry.state.reuse.miss_reason = (
                MissReason.POOL_MISS if is_pool else MissReason.PULL_FAILED
            )
        if is_pool:
            self._on_pool_read(entry.state.keys.at(entry.num_tokens), result)
        result.source = entry.source
        self._results.append(result)

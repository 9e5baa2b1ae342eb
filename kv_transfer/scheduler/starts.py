"""Where a request starts: from a parked snapshot, from the host tier, after a pull, or cold."""

from typing import NamedTuple

from cluster_api.keys import PrefixKeys
from kv_transfer.messages import BlockIds
from kv_transfer.scheduler.cache import Match, SnapshotCache
from kv_transfer.scheduler.host_tier import HostTier
from kv_transfer.scheduler.interfaces import BlockTables, EngineRequest, has_states, rows_of
from kv_transfer.scheduler.pulls import PullTracker
from kv_transfer.scheduler.request_state import RequestSnapshotState

# Resuming needs a few more blocks than starting cold. A request that an idle cache keeps turning
# away would wait forever for them, so it starts cold.
_MAX_IDLE_LOOKUPS = 3


class CacheHit(NamedTuple):
    blocks: BlockIds
    num_tokens: int
    has_state: bool
    """False if it shares only rows, and a pull brings the rest."""


class ExpectedStart(NamedTuple):
    num_tokens: int
    blocks: BlockIds
    """The parked blocks that it would resume from."""
    is_pulling: bool
    reload_key: bytes = b""
    """If set, it first waits for this snapshot from the host tier, as it would for a pull."""
    resume_key: bytes = b""
    """If set, losing this snapshot of the cache or the tier would cost it computed tokens."""


class StartFinder:
    """Holds no state of its own. For the engine's thread only."""

    def __init__(
        self, cache: SnapshotCache, tables: BlockTables, host: HostTier, pulls: PullTracker
    ) -> None:
        self._cache, self._tables, self._host, self._pulls = cache, tables, host, pulls
        self._has_states = has_states(tables)

    def count_resumable(self, keys: PrefixKeys, max_tokens: int) -> int:
        matches = (cache.match(keys, max_tokens) for cache in (self._cache, self._host.cache))
        return max(m.num_resumable_tokens if self._has_states else m.num_rows for m in matches)

    def foresee(
        self, request: EngineRequest, state: RequestSnapshotState, max_tokens: int
    ) -> ExpectedStart:
        match = self._cache.match(state.keys, max_tokens)
        num_pulled = state.pull.num_tokens if state.pull else 0
        is_cacheable = not request.skip_reading_external_kv
        is_pulling = is_cacheable and num_pulled > match.num_resumable_tokens
        if is_cacheable and (saved := self._host.find_reload(state, match, max_tokens)):
            start = min(max(saved.num_tokens, num_pulled), max_tokens)
            return ExpectedStart(start, self._shared_rows(match), True, saved.key, saved.key)
        if self._has_states and not is_pulling:
            if found := match.resumable:
                return ExpectedStart(found.num_tokens, found.blocks, False, resume_key=found.key)
            return ExpectedStart(0, (), False)
        if is_pulling:
            return ExpectedStart(num_pulled, self._shared_rows(match), True)
        key = match.rows.key if match.rows and match.num_rows else b""
        return ExpectedStart(match.num_rows, self._shared_rows(match), False, resume_key=key)

    def look_up(
        self, request: EngineRequest, state: RequestSnapshotState, max_tokens: int
    ) -> CacheHit | None:
        is_cacheable = not request.skip_reading_external_kv
        match = self._cache.match(state.keys, max_tokens)
        state.num_idle_lookups += self._tables.num_used_blocks == 0
        if state.num_idle_lookups > _MAX_IDLE_LOOKUPS:
            match = Match()
        num_shared = self._pulls.plan(request.request_id, match, is_cacheable)
        if num_shared is not None:
            snapshot, num_tokens = match.rows, num_shared
        elif self._has_states:
            snapshot, num_tokens = match.resumable, match.num_resumable_tokens
        else:
            snapshot, num_tokens = match.rows, match.num_rows
        num_resumed = self._pulls.num_planned_tokens(request.request_id) or num_tokens
        state.note_lookup(match, num_resumed, is_cacheable)
        if snapshot is None or num_tokens == 0:
            return None
        state.resumed_key = snapshot.key if num_shared is None else b""
        return CacheHit(snapshot.blocks, num_tokens, has_state=num_shared is None)

    def _shared_rows(self, match: Match) -> BlockIds:
        return rows_of(self._tables, match.rows.blocks, match.num_rows) if match.rows else ()

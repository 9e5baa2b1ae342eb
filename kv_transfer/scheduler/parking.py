"""Taking a running request's states: at a chunk's start, inside its pass, and at its end."""

import time

from cluster_api.state_writes import StateWrite
from kv_transfer.messages import BlockIds
from kv_transfer.scheduler.cache import SnapshotCache
from kv_transfer.scheduler.host_tier import HostTier
from kv_transfer.scheduler.interfaces import BlockTables
from kv_transfer.scheduler.pool_jobs import PoolJobScheduler
from kv_transfer.scheduler.request_state import RequestSnapshotState
from kv_transfer.scheduler.retention import Reason


class StateParker:
    """Owns the states that the next step must write. For the engine's thread only.

    The host tier and the pool hear of every snapshot that it parks, except a probe's.
    """

    def __init__(
        self, cache: SnapshotCache, tables: BlockTables, host: HostTier, pool: PoolJobScheduler
    ) -> None:
        self._cache, self._tables, self._host, self._pool = cache, tables, host, pool
        self._writes: list[StateWrite] = []

    def park_chunk(
        self, request_id: str, state: RequestSnapshotState, chunk: range, inside: dict[int, Reason]
    ) -> None:
        """Before the step that computes it. `inside` is from `state.settle_cuts`."""
        if chunk.start and chunk.start in state.cuts:
            self._copy_state(request_id, state, chunk.start)
        for position, reason in inside.items():
            self._write_state(request_id, state, chunk, position, reason)
        state.cuts = {cut: why for cut, why in state.cuts.items() if cut >= chunk.stop}

    def park_end(
        self, request_id: str, state: RequestSnapshotState, num_tokens: int, is_answer: bool
    ) -> None:
        """The request's own blocks, which it will not write again."""
        blocks = self._tables.of_request(request_id, num_tokens)
        self._park(state, num_tokens, blocks, state.explain_ending(num_tokens, is_answer))

    def take_writes(self) -> list[StateWrite]:
        writes, self._writes = self._writes, []
        return writes

    def _copy_state(self, request_id: str, state: RequestSnapshotState, start: int) -> None:
        """Copy the recurrent state aside before this step moves it on."""
        if known := self._cache.get(state.keys.at(start)):
            if state.cuts[start].is_rung and known.reason.is_of_one_turn:
                known.reason = state.cuts[start]  # so that it outlasts its turn
            return
        blocks = self._tables.of_request(request_id, start)
        if self._tables.copy_states(blocks, start):
            self._park(state, start, blocks, state.cuts[start])

    def _write_state(
        self, request_id: str, state: RequestSnapshotState, chunk: range, position: int, why: Reason
    ) -> None:
        """Have the model write the state at `position` as this step passes it."""
        tables = self._tables
        if self._cache.get(state.keys.at(position)) or (targets := tables.new_states()) is None:
            return
        running = tables.of_request(request_id, chunk.stop)
        sources = [ids[0] if target else 0 for ids, target in zip(running, targets, strict=True)]
        self._writes.append(StateWrite(request_id, position - chunk.start, sources, targets))
        rows = tables.of_request(request_id, position)
        blocks = tuple(
            [target] if target else ids for ids, target in zip(rows, targets, strict=True)
        )
        self._park(state, position, blocks, why)

    def _park(
        self, state: RequestSnapshotState, num_tokens: int, blocks: BlockIds, reason: Reason
    ) -> None:
        snapshot = self._cache.park(state.keys, num_tokens, blocks, reason)
        if not state.is_probe:
            self._host.on_parked(snapshot)
            self._pool.on_parked(snapshot, time.monotonic(), state)

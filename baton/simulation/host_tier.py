"""A worker's host tier: the real one's choices, with copies that need no ranks."""

from collections.abc import Callable, Collection, Iterable
from typing import cast

from baton.simulation.hardware import Machine
from baton.simulation.memory import SimulatedMemory
from cluster_api.config import Config
from cluster_api.keys import PrefixKeys
from cluster_api.proto.worker_pb2 import Report
from kv_transfer.kinds import ROWS, STATE
from kv_transfer.layout import Layout
from kv_transfer.messages import HostReport, HostSpec, RankResults
from kv_transfer.scheduler.cache import Snapshot
from kv_transfer.scheduler.changes import take_tier_changes
from kv_transfer.scheduler.host_tier import HostTier
from kv_transfer.scheduler.interfaces import BlockTables, CacheSpec


class _SavedTables:
    """What a tier asks of `BlockTables` to save. A save that takes no time pins nothing."""

    def __init__(self, machine: Machine, memory: SimulatedMemory) -> None:
        self._memory, self.idle_blocks = memory, memory.idle_blocks
        self.kinds = [ROWS, STATE] if machine.state_bytes else [ROWS]
        self.block_sizes = [machine.page_tokens] * len(self.kinds)
        self.num_blocks = int(memory.num_blocks)

    @property
    def num_used_blocks(self) -> int:
        return self._memory.used_bytes // self._memory.page_bytes

    @property
    def num_parked_blocks(self) -> int:
        return self._memory.parked_bytes // self._memory.page_bytes

    def pin(self, block_ids: Iterable[int]) -> None:
        pass

    unpin = pin


class SimulatedHostTier:
    """Owns what one simulated worker has in host memory. Saves take no time."""

    def __init__(
        self, machine: Machine, device: SimulatedMemory, config: Config, clock: Callable[[], float]
    ) -> None:
        self._machine, self._device, ranks = machine, device, machine.num_ranks
        # The ranks keep one copy of the rows between them, and each its own share of a state.
        num_slots = ranks * machine.host_tier_bytes // device.page_bytes
        host = HostSpec(num_slots, device.page_bytes, ranks, (1, ranks))
        spec = CacheSpec(Layout(()), {}, 1, machine.page_tokens, 0, False, host=host)
        tables = cast(BlockTables, _SavedTables(machine, device))
        self._tier = HostTier(config, spec, device.cache, tables, clock)
        self.cache = self._tier.cache

    def find(self, keys: PrefixKeys, max_tokens: int) -> Snapshot | None:
        return self.cache.match(keys, max_tokens).resumable if self._tier.used_bytes else None

    def on_parked(self, snapshot: Snapshot) -> None:
        self._tier.on_parked(snapshot)

    def save_ahead(self, awaited_keys: Collection[bytes]) -> None:
        """Call before the cache evicts."""
        self._tier.set_awaited(awaited_keys)
        self._finish_saves()
        self._tier.make_way(0)  # its blocks are taken already, so the cache is over its size
        self._finish_saves()

    def _finish_saves(self) -> None:
        while jobs := self._tier.take_jobs():
            reports = [HostReport(job.id, [], 0, 0.0) for job in jobs]
            self._tier.on_rank_results([RankResults(host=reports)])

    def reload(self, snapshot: Snapshot) -> None:
        self._device.store(snapshot)
        self._device.cache.learn_from(snapshot)
        if self.cache.get(snapshot.key) is snapshot:
            self.cache.refresh(snapshot)

    def reload_seconds(self, snapshot: Snapshot) -> float:
        machine = self._machine
        num_bytes = snapshot.num_tokens * machine.row_bytes
        num_bytes += machine.state_bytes // machine.num_ranks
        return machine.reload_seconds + num_bytes * machine.reload_byte_seconds

    def describe_changes(self, report: Report) -> None:
        """Of both tiers, as a real worker does."""
        evicted, stored, _ = take_tier_changes(self._device.cache, self.cache)
        report.evicted.extend(evicted)
        report.stored.extend(stored)
        report.load.host_capacity_bytes = self._tier.capacity_bytes
        report.load.host_used_bytes = self._tier.used_bytes

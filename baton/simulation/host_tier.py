"""A model of a worker's host tier."""

from pydantic import ByteSize

from baton.simulation.hardware import Machine
from baton.simulation.memory import SimulatedMemory
from cluster_api.keys import PrefixKeys
from cluster_api.proto.worker_pb2 import Report
from kv_transfer.scheduler.cache import Snapshot
from kv_transfer.scheduler.retention import Reason


class SimulatedHostTier:
    """Owns what one simulated worker has in host memory. Saves take no time.

    It behaves as the real tier does once that is full: the cache's coldest sessions are saved
    before the cache gives them up, and a session that is reloaded gives up its copy.
    """

    def __init__(
        self, machine: Machine, device: SimulatedMemory, half_life: float, ahead_share: float
    ) -> None:
        # The ranks keep one copy of the rows between them.
        whole = ByteSize(machine.num_ranks * machine.host_tier_bytes)
        shared = machine.model_copy(update={"capacity_bytes": whole or 1, "num_ranks": 1})
        self._machine, self._device = machine, device
        self._memory = SimulatedMemory(shared, half_life)
        self._num_ahead_blocks = int(ahead_share * device.num_blocks)
        self.cache = self._memory.cache

    def find(self, keys: PrefixKeys, max_tokens: int) -> Snapshot | None:
        return self.cache.match(keys, max_tokens).resumable if self._memory.parked_bytes else None

    def save_ahead(self) -> None:
        """Call before the cache evicts."""
        if self._machine.host_tier_bytes and self._device.is_overfull:
            coldest = self._device.find_coldest(self._num_ahead_blocks)
            for snapshot in coldest:
                if not snapshot.is_superseded and snapshot.reason != Reason.INTERVAL:
                    self._memory.store(snapshot)
            self._memory.trim()
            self._device.cache.set_expendable(set(coldest))

    def reload(self, snapshot: Snapshot) -> None:
        self._device.store(snapshot)
        self.drop_prefixes(snapshot.keys, snapshot.num_tokens)

    def drop_prefixes(self, keys: PrefixKeys, num_tokens: int) -> None:
        """A session resumes there, and the cache has its rows."""
        while (saved := self.find(keys, num_tokens)) and saved.reason.is_of_one_turn:
            self.cache.evict(saved)

    def reload_seconds(self, snapshot: Snapshot) -> float:
        machine = self._machine
        num_bytes = snapshot.num_tokens * machine.row_bytes
        num_bytes += machine.state_bytes // machine.num_ranks
        return machine.reload_seconds + num_bytes * machine.reload_byte_seconds

    def describe_changes(self, report: Report) -> None:
        """Of both tiers, as a real worker does."""
        cache = self._device.cache
        (evicted, stored), (dropped, saved) = cache.take_changes(), self.cache.take_changes()
        report.stored.extend(snapshot.info() for snapshot in stored)
        for key in dict.fromkeys([*evicted, *dropped, *(snapshot.key for snapshot in saved)]):
            if cache.get(key):
                continue
            if snapshot := self.cache.get(key):
                report.stored.append(snapshot.info(is_on_host=True))
            else:
                report.evicted.append(key)
        report.load.host_capacity_bytes = self._machine.host_tier_bytes
        report.load.host_used_bytes = self._memory.parked_bytes // self._machine.num_ranks

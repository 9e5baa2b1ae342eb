"""Where one rank's bytes of a write to the pool are, for this rank's lanes and for other ranks."""

import logging
import threading

import torch

from kv_transfer.messages import PoolWrite
from kv_transfer.worker.addresses import Blocks
from kv_transfer.worker.host_copies import HostCopier
from kv_transfer.worker.memory import CacheMemory

logger = logging.getLogger(__name__)

_NUM_KEPT = 16  # far more than the scheduler runs at once


class WriteSource:
    """The engine's cache, or the host tier. Any thread may call it."""

    def __init__(
        self,
        job: PoolWrite,
        queued: "torch.cuda.Event | None",
        cache: CacheMemory,
        copier: HostCopier | None,
    ) -> None:
        """The blocks are complete once `queued` has happened."""
        self.job, self.queued, self._copier = job, queued, copier
        self._lock, self._unchecked, self._is_damaged = threading.Lock(), list(job.on_host), False
        self.memory = cache
        self.blocks: Blocks = job.blocks
        if job.on_host and copier:
            slots: list[list[int]] = [[] for _ in job.blocks]
            for copy in job.on_host:
                slots[copy.group].append(copy.slots[cache.rank % len(copy.slots)])
            self.memory, self.blocks = copier.host.as_cache(), slots

    def is_sound(self, first_row: int) -> bool:
        """Check all but the rows below `first_row`, or a damaged copy would get a sound digest."""
        memory = self.memory
        first_pages = {
            memory.groups[index]: spread.count(first_row // kind.unit_tokens)
            // memory.views[index].shape[1]
            for kind, spread, regions in memory.slice.strands
            if kind.is_prefix
            for index in regions
        }
        with self._lock:
            due = [c for c in self._unchecked if c.page >= first_pages.get(c.group, 0)]
            self._unchecked = [c for c in self._unchecked if c.page < first_pages.get(c.group, 0)]
            if due and self._copier and not self._copier.is_sound(due, self.job.num_tokens):
                logger.warning("checksum mismatch in the host tier; a write to the pool is dropped")
                self._is_damaged = True
            return not self._is_damaged


class OpenWrites:
    """The last writes that this rank was given. Another rank may ask for one before it comes."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._sources: dict[int, WriteSource] = {}

    def add(self, source: WriteSource) -> None:
        with self._changed:
            self._sources[source.job.id] = source
            self._changed.notify_all()

    def get(self, job_id: int, seconds: float) -> WriteSource:
        """Raises KeyError if it has not come in so long."""
        with self._changed:
            self._changed.wait_for(lambda: job_id in self._sources, seconds)
            source = self._sources[job_id] = self._sources.pop(job_id)
            while len(self._sources) > _NUM_KEPT:
                del self._sources[next(iter(self._sources))]
            return source

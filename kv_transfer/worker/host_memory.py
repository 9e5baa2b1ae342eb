"""The memory of one rank's host tier."""

import ctypes
import logging
import mmap
import socket
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil
import torch

from cluster_api.config.host_cache import HostCacheConfig
from cluster_api.machine import memory_limit_bytes
from cluster_api.proto.snapshot_pb2 import Offer, Shard
from kv_transfer.kinds import STATE
from kv_transfer.layout import Table
from kv_transfer.messages import BlockCopy, HostSpec
from kv_transfer.slices import Slice
from kv_transfer.worker.host_checksums import SlotChecksums
from kv_transfer.worker.links import AllGather
from kv_transfer.worker.memory import CacheMemory
from kv_transfer.worker.runs import WORD
from kv_transfer.worker.shared_memory import map_together

logger = logging.getLogger(__name__)

_MACHINE_SHARE = 1 / 3
_MAX_CACHES = 4
_MAX_CPU_BYTES = 256 << 20
# Pinning holds a lock of the driver, which the model's launches need too.
_SEGMENT_BYTES = 256 << 20
_PAUSE_SECONDS = 0.005


def default_bytes(config: HostCacheConfig, cache: CacheMemory) -> int:
    num_gpus = len(list(Path("/proc/driver/nvidia/gpus").glob("*"))) or torch.cuda.device_count()
    num_ranks = config.ranks_per_machine or max(num_gpus, _ranks_here(cache, num_gpus))
    num_bytes = psutil.virtual_memory().total / num_ranks
    if limit := memory_limit_bytes():
        num_inside = config.ranks_per_machine or max(
            torch.cuda.device_count(), _ranks_here(cache, num_gpus)
        )
        num_bytes = min(num_bytes, limit / num_inside)
    is_cpu = cache.device.type == "cpu"
    most = _MAX_CPU_BYTES if is_cpu else _MAX_CACHES * sum(cache.allocations().values())
    return min(int(_MACHINE_SHARE * num_bytes), most)


def _ranks_here(cache: CacheMemory, num_gpus: int) -> int:
    """On GPUs, the stages of a pipeline are on machines of their own, or counted by the GPUs."""
    return cache.slice.stage_size if num_gpus else cache.num_ranks


class HostMemory:
    """Owns the tier's slots, each of which holds one block's regions back to back.

    A stage's ranks on one machine map the same memory, so rows that they all hold are kept once.
    Any thread may call it. On a GPU it is pinned in the background, from the first slot on, which
    would break a graph's capture: make it after those.
    """

    def __init__(self, config: HostCacheConfig, cache: CacheMemory, all_gather: AllGather) -> None:
        self._cache, ends = cache, Counter[int]()
        self.offsets = np.zeros(len(cache.views), np.int64)
        """Of each region within its slot."""
        for index, (view, group) in enumerate(zip(cache.views, cache.groups, strict=True)):
            self.offsets[index] = ends[group]
            ends[group] += view.shape[1] * view.shape[2]
        slot_bytes = -(-max(ends.values()) // mmap.PAGESIZE) * mmap.PAGESIZE
        given = config.memory_bytes
        wanted = default_bytes(config, cache) if given is None else int(given)
        num_own = min(all_gather(wanted // slot_bytes))
        self.summer = SlotChecksums(cache.addresses)
        width = self.summer.width
        own_bytes = num_own * (slot_bytes + width * WORD)
        self._map, num_sharers = _map_slots(own_bytes, cache.slice, all_gather)
        split = {
            cache.groups[index]
            for index, region in enumerate(cache.layout.regions)
            if region.kind == STATE or region.num_heads * cache.slice.spread_of(index).period > 1
        }
        widths = tuple(num_sharers if g in split else 1 for g in range(max(cache.groups) + 1))
        self.spec = HostSpec(num_own * num_sharers, slot_bytes, num_sharers, widths)
        self._bytes = torch.frombuffer(self._map, dtype=torch.uint8)
        self.address, num_slots = self._bytes.data_ptr(), self.spec.num_slots
        sums = np.frombuffer(self._map, np.uint64, num_slots * width, num_slots * slot_bytes)
        self.checksums = sums.reshape(num_slots, width)
        """For each slot, as computed from the cache before the copy."""
        self._progress = threading.Condition()
        self._num_ready = 0 if cache.device.type == "cuda" else num_slots
        if self._num_ready < num_slots:
            threading.Thread(target=self._pin, name="baton-host-pin", daemon=True).start()

    def as_cache(self) -> CacheMemory:
        """The same bytes by region, with slots for blocks. Nothing here has been checked."""
        return self._as_cache

    @cached_property
    def _as_cache(self) -> CacheMemory:
        cache, (num_slots, slot_bytes, *_) = self._cache, self.spec
        views = [
            self._bytes.as_strided((num_slots, units, size), (slot_bytes, size, 1), offset)
            for view, offset in zip(cache.views, self.offsets.tolist(), strict=True)
            for _, units, size in [view.shape]
        ]
        return replace(cache, views=views)

    def slots_of(self, copies: Sequence[BlockCopy]) -> Table:
        """This rank's."""
        return np.array([c.slots[self._cache.rank % len(c.slots)] for c in copies], np.int64)

    def seal(self, endpoint: str, offer: Offer, copies: Sequence[BlockCopy]) -> Shard:
        """Describe a part of the snapshot in these slots. It reads none of their bytes."""
        addresses, slots = self.as_cache().addresses, self.slots_of(copies)
        # The offer names the first rank's slots. A group in which this rank's differ has one block.
        shifts = np.zeros(len(offer.groups), np.int64)
        shifts[[c.group for c in copies]] = slots - [c.slots[0] for c in copies]
        starts = addresses.starts + shifts[addresses.groups] * addresses.strides
        shard = replace(addresses, starts=starts).to_shard(endpoint)
        self.summer.fill(shard, self.checksums[slots], copies, offer)
        return shard

    def wait_for(self, slot: int) -> None:
        with self._progress:
            self._progress.wait_for(lambda: slot < self._num_ready)

    def _pin(self) -> None:
        """CUDA keeps a failure for the thread's next kernel to raise, and this one runs none."""
        num_slots, slot_bytes, num_sharers, _ = self.spec
        step = max(1, _SEGMENT_BYTES // slot_bytes)
        segments = [range(num_slots)[first : first + step] for first in range(0, num_slots, step)]
        try:
            torch.cuda.set_device(self._cache.device)
            cudart, started = torch.cuda.cudart(), time.monotonic()
            for slots in segments:
                address, size = self.address + slots.start * slot_bytes, len(slots) * slot_bytes
                if num_sharers == 1:  # else another rank may have saved to it already
                    ctypes.memset(address, 0, size)  # page faults, outside the driver's lock
                status = cudart.cudaHostRegister(address, size, 0)
                if status != cudart.cudaError.success:
                    logger.warning("the host tier cannot be pinned (%s), so it is slower", status)
                    return
                self._set_ready(slots.stop)
                time.sleep(_PAUSE_SECONDS)
            gigabytes, seconds = num_slots * slot_bytes / 1e9, time.monotonic() - started
            logger.info("pinned the host tier's %.1f GB in %.1f s", gigabytes, seconds)
        finally:
            self._set_ready(num_slots)

    def _set_ready(self, num_slots: int) -> None:
        with self._progress:
            self._num_ready = num_slots
            self._progress.notify_all()


def _map_slots(num_bytes: int, own: Slice, all_gather: AllGather) -> tuple[mmap.mmap, int]:
    """A stage's bytes as one mapping if its ranks can share it, with the number that do."""
    machines, size = all_gather(socket.gethostname()), own.stage_size
    is_together = all(name == machines[rank - rank % size] for rank, name in enumerate(machines))
    if size > 1 and is_together and num_bytes:
        shared = map_together("host-tier", num_bytes * size, own.rank, own.stage_ranks, all_gather)
        if shared is not None:
            return shared, size
    return mmap.mmap(-1, max(num_bytes, WORD), mmap.MAP_PRIVATE), 1

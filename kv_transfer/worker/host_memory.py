"""The memory of one rank's host tier."""

import ctypes
import logging
import mmap
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import psutil
import torch

from cluster_api.config.host_cache import HostCacheConfig
from cluster_api.machine import memory_limit_bytes
from kv_transfer.messages import HostSpec
from kv_transfer.worker.memory import CacheMemory
from kv_transfer.worker.runs import WORD

logger = logging.getLogger(__name__)

AllGather = Callable[[Any], list[Any]]
"""Gives every rank's value, in the order of the ranks. Every rank must call it."""

_MACHINE_SHARE = 1 / 3
_MAX_CACHES = 4
_MAX_CPU_BYTES = 256 << 20
# Pinning holds a lock of the driver, which the model's launches need too.
_SEGMENT_BYTES = 256 << 20
_PAUSE_SECONDS = 0.005


def default_bytes(config: HostCacheConfig, cache: CacheMemory) -> int:
    num_gpus = len(list(Path("/proc/driver/nvidia/gpus").glob("*"))) or torch.cuda.device_count()
    num_ranks = config.ranks_per_machine or max(num_gpus, cache.num_ranks)
    num_bytes = psutil.virtual_memory().total / num_ranks
    if limit := memory_limit_bytes():
        num_inside = config.ranks_per_machine or max(torch.cuda.device_count(), cache.num_ranks)
        num_bytes = min(num_bytes, limit / num_inside)
    is_cpu = cache.device.type == "cpu"
    most = _MAX_CPU_BYTES if is_cpu else _MAX_CACHES * sum(cache.allocations().values())
    return min(int(_MACHINE_SHARE * num_bytes), most)


class HostMemory:
    """Owns the tier's slots, each of which holds one block's regions back to back.

    Ranks on one machine map the same memory, so rows that they all hold are kept once. Any thread
    may call it. On a GPU it is pinned in the background, from the first slot on, which would
    break a graph's capture: make it after those.
    """

    def __init__(self, config: HostCacheConfig, cache: CacheMemory, all_gather: AllGather) -> None:
        self._cache, ends = cache, Counter[int]()
        self.offsets: list[int] = []
        """Of each region within its slot."""
        for view, group in zip(cache.views, cache.groups, strict=True):
            self.offsets.append(ends[group])
            ends[group] += view.shape[1] * view.shape[2]
        slot_bytes = -(-max(ends.values()) // mmap.PAGESIZE) * mmap.PAGESIZE
        given = config.memory_bytes
        wanted = default_bytes(config, cache) if given is None else int(given)
        num_own = min(all_gather(wanted // slot_bytes))
        self._map, num_sharers = _map_slots(num_own * (slot_bytes + WORD), cache.rank, all_gather)
        regions = list(zip(cache.layout.regions, cache.groups, strict=True))
        split = {group for region, group in regions if region.is_state or region.num_heads > 1}
        widths = tuple(num_sharers if g in split else 1 for g in range(max(cache.groups) + 1))
        self.spec = HostSpec(num_own * num_sharers, slot_bytes, num_sharers, widths)
        self._bytes = torch.frombuffer(self._map, dtype=torch.uint8)
        self.address, num_slots = self._bytes.data_ptr(), self.spec.num_slots
        self.checksums = np.frombuffer(self._map, np.uint64, num_slots, num_slots * slot_bytes)
        """For each slot, as computed from the cache before the copy."""
        self._progress = threading.Condition()
        self._num_ready = 0 if cache.device.type == "cuda" else num_slots
        if self._num_ready < num_slots:
            threading.Thread(target=self._pin, name="baton-host-pin", daemon=True).start()

    def as_cache(self) -> CacheMemory:
        """The same bytes by region, with slots for blocks. Nothing here has been checked."""
        cache, (num_slots, slot_bytes, *_) = self._cache, self.spec
        views = [
            self._bytes.as_strided((num_slots, units, size), (slot_bytes, size, 1), offset)
            for view, offset in zip(cache.views, self.offsets, strict=True)
            for _, units, size in [view.shape]
        ]
        return CacheMemory(cache.layout, cache.rank, cache.num_ranks, views, cache.groups)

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


def _map_slots(num_bytes: int, rank: int, all_gather: AllGather) -> tuple[mmap.mmap, int]:
    """All ranks' bytes as one mapping if they can share it, with the number that do."""
    machines = all_gather(socket.gethostname())
    if len(machines) == 1 or len(set(machines)) > 1 or not num_bytes:
        return mmap.mmap(-1, max(num_bytes, WORD), mmap.MAP_PRIVATE), 1
    # Unlike a file in /dev/shm, this has no quota of its own and goes with its processes.
    with open(os.memfd_create(f"baton-host-tier-{uuid4()}"), "r+b") as own:
        own.truncate(num_bytes * len(machines) if rank == 0 else 0)
        link = f"/proc/{os.getpid()}/fd/{own.fileno()}"
        link, target = all_gather((link, os.readlink(link)))[0]
        mapping = None
        # Containers may have one host name, and yet not see each other's processes.
        with suppress(OSError):
            if os.readlink(link) == target:
                with open(link, "r+b") as first:
                    mapping = mmap.mmap(first.fileno(), 0)
        if all(all_gather(mapping is not None)) and mapping is not None:
            return mapping, len(machines)
    return mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE), 1

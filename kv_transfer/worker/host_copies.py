"""One rank's copies between its cache and its host tier, all off the model's thread."""

import ctypes
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from kv_transfer.layout import Table
from kv_transfer.messages import BlockCopy, HostJob, HostReport
from kv_transfer.worker.device_events import finish_queued_work, record_event
from kv_transfer.worker.host_memory import HostMemory
from kv_transfer.worker.memory import CacheMemory
from kv_transfer.worker.runs import Runs

logger = logging.getLogger(__name__)

BatchCopy = Callable[[Tensor, Tensor, Tensor], None]
"""Queues copies for the GPU's copy engines on the current stream: sources, targets and sizes."""

# A step's own small copies share the engines, and may wait behind one batch. Its submission also
# holds the GIL.
_SAVE_BATCH_BYTES = 32 << 20
_RELOAD_BATCH_BYTES = 256 << 20

_HOST = torch.device("cpu")

_Queue = queue.SimpleQueue[tuple[HostJob, "torch.cuda.Event | None"]]


class HostCopier:
    """Owns a thread and a stream for saves, and another for reloads.

    The model's thread submits jobs, and each gives exactly one report, after its last write. A
    checksum is taken in the cache before a save and after a reload, so it covers both copies.
    """

    def __init__(
        self,
        cache: CacheMemory,
        host: HostMemory,
        batch_copy: BatchCopy,
        on_progress: Callable[[], None],
    ) -> None:
        self._cache, self.host = cache, host
        self._batch_copy, self._on_progress = batch_copy, on_progress
        self._device = cache.device
        self._reports: queue.SimpleQueue[HostReport] = queue.SimpleQueue()
        self._queues: dict[bool, _Queue] = {True: queue.SimpleQueue(), False: queue.SimpleQueue()}
        for jobs in self._queues.values():
            threading.Thread(
                target=self._work, args=(jobs,), name="baton-host", daemon=True
            ).start()

    def submit(self, jobs: Iterable[HostJob]) -> None:
        """They start once the GPU has done all that the calling thread has queued."""
        for job in jobs:
            self._queues[job.is_save].put((job, record_event(self._device)))

    def take_reports(self) -> list[HostReport]:
        return [self._reports.get() for _ in range(self._reports.qsize())]

    def is_sound(self, copies: Sequence[BlockCopy], num_tokens: int) -> bool:
        """Whether these pinned blocks of the tier match their checksums. From any thread."""
        slots, summer = self.host.slots_of(copies), self.host.summer
        runs, owners, on_host = self._locate(copies, slots, num_tokens)
        sums = summer.compute(runs._replace(address=on_host), owners, copies, num_tokens, _HOST)
        return np.array_equal(sums, self.host.checksums[slots])

    def _work(self, jobs: _Queue) -> None:
        stream = None
        while True:
            job, queued = jobs.get()
            try:
                if queued is not None:
                    if stream is None:
                        torch.cuda.set_device(self._device)
                        stream = torch.cuda.Stream(priority=0 if job.is_save else -1)
                        torch.cuda.set_stream(stream)
                    queued.synchronize()
                with torch.inference_mode():
                    report = self._run(job)
            except Exception:
                logger.exception("a copy to or from the host tier failed")
                report = HostReport(job.id, [copy.host_block for copy in job.copies], 0, 0.0)
            self._reports.put(report)
            self._on_progress()

    def _run(self, job: HostJob) -> HostReport:
        rank, num_sharers = self._cache.rank, self.host.spec.num_sharers
        copies = [
            copy
            for copy in job.copies
            # Ranks take turns at saving the pages that they all hold.
            if not job.is_save or len(copy.slots) > 1 or (copy.page - rank) % num_sharers == 0
        ]
        if not copies:
            return HostReport(job.id, [], 0, 0.0)
        slots = self.host.slots_of(copies)
        self.host.wait_for(int(slots.max()))
        started = time.perf_counter()
        runs, owners, on_host = self._locate(copies, slots, job.num_tokens)
        sizes, bad = runs.sizes, []
        summed = runs, owners, copies, job.num_tokens, self._cache.device
        if job.is_save:
            self.host.checksums[slots] = self.host.summer.compute(*summed)
            self._copy(runs.address, on_host, sizes, is_save=True)
        else:
            self._copy(on_host, runs.address, sizes, is_save=False)
            self._cache.clear_page_ends(job.blocks, job.num_tokens)
            differs = self.host.summer.compute(*summed) != self.host.checksums[slots]
            if bad := [copies[at].host_block for at in np.flatnonzero(differs.any(axis=1))]:
                logger.warning("checksum mismatch in %d blocks of the host tier", len(bad))
        return HostReport(job.id, bad, int(sizes.sum()), time.perf_counter() - started)

    def _locate(
        self, copies: Sequence[BlockCopy], slots: Table, num_tokens: int
    ) -> tuple[Runs, Table, Table]:
        """The runs in the cache, each one's index in `copies`, and its address on the host."""
        cache, own = self._cache.addresses, self._cache.slice
        # For each region: the indices of its units, and the page that its first block holds.
        starts, stops, first_pages = np.zeros((3, len(cache.groups)), np.int64)
        stops[own.states] = own.num_heads[own.states]
        for kind, spread, members in own.strands:
            used = spread.within(kind.units(range(num_tokens), num_tokens))
            starts[list(members)], stops[list(members)] = used.start, used.stop
            if not kind.is_prefix:
                first_pages[list(members)] = [cache.first_page(i, num_tokens) for i in members]
        groups, pages, blocks = np.array([copy[:3] for copy in copies], np.int64).T
        owners, regions = np.nonzero(groups[:, None] == cache.groups)
        size, unit = cache.page_units[regions], own.unit_bytes[regions]
        edges = (first_pages[regions] + pages[owners]) * size
        firsts = np.maximum(edges, starts[regions])
        counts, skipped = np.minimum(edges + size, stops[regions]) - firsts, (firsts - edges) * unit
        address = cache.starts[regions] + blocks[owners] * cache.strides[regions] + skipped
        on_host = slots[owners] * self.host.spec.slot_bytes + self.host.offsets[regions] + skipped
        kept = counts > 0
        runs = Runs(*(column[kept] for column in (regions, firsts, address, counts, unit)))
        return runs, owners[kept], self.host.address + on_host[kept]

    def _copy(self, sources: Table, targets: Table, sizes: Table, is_save: bool) -> None:
        """Returns when the bytes have arrived."""
        if not (self._device.type == "cuda" and len(sizes)):
            for source, target, size in np.stack([sources, targets, sizes], 1).tolist():
                ctypes.memmove(target, source, size)
            return
        batches = np.cumsum(sizes) // (_SAVE_BATCH_BYTES if is_save else _RELOAD_BATCH_BYTES)
        edges = np.flatnonzero(np.diff(batches)) + 1
        try:
            for batch in np.split(np.stack([sources, targets, sizes]), edges, axis=1):
                self._batch_copy(*(torch.from_numpy(row.copy()) for row in batch))
                if is_save:
                    finish_queued_work(self._device)
        finally:
            finish_queued_work(self._device)

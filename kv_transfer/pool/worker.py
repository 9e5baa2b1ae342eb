"""One rank's reads and writes of the pool, all off the model's thread."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, compress

import numpy as np
import torch

from cluster_api.config import Config
from kv_transfer.messages import (
    WITHDRAWN,
    Distrust,
    PoolJob,
    PoolReport,
    PoolWrite,
    PullJob,
    Purge,
    Remove,
)
from kv_transfer.pool.client import PoolError, StoreClient
from kv_transfer.pool.lanes import StagingSlot, WindowLanes
from kv_transfer.pool.names import MARKER, SPAN_TOKENS, ChainLink, ObjectNames
from kv_transfer.pool.objects import StoreOutcome
from kv_transfer.pool.packing import Objects, Packing, Pieces, Window, fit_window_bytes
from kv_transfer.pool.parts import names_for
from kv_transfer.pool.sources import OpenWrites, WriteSource
from kv_transfer.worker.device_events import finish_queued_work, record_event
from kv_transfer.worker.exchange import SharedPull
from kv_transfer.worker.host_copies import HostCopier
from kv_transfer.worker.links import RankLinkError, RankLinks
from kv_transfer.worker.memory import CacheMemory
from kv_transfer.worker.shared_memory import pin

logger = logging.getLogger(__name__)

# A full store makes room only once a put has failed, and with an SSD only once a second.
_FULL_PAUSES_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.4, 0.4, 0.0)
_NUM_WRITE_LANES = 2
_LABELS_BYTES = 4096
# A later stage of a pipeline gets a job only after the steps before it.
_PIECES_SECONDS = 30.0
_NO_COPIES = np.empty((0, 6), np.int64)


class PoolWorker:
    """Owns one rank's store client, its lanes, and the thread that runs its pool jobs in order.

    The model's thread submits jobs, and pulls' threads read. The client's buffer begins with room
    for that thread's labels, and then has a slot for each lane. Every job gives exactly one report.
    """

    def __init__(
        self,
        config: Config,
        memory: CacheMemory,
        fingerprint: str,
        on_progress: Callable[[], None],
        host_copier: HostCopier | None = None,
        links: RankLinks | None = None,
    ) -> None:
        """`links` is needed if ranks divide layers or tokens."""
        self.memory, self._on_progress, self._host_copier = memory, on_progress, host_copier
        self._links, self._writes = links, OpenWrites()
        self._names = names_for(memory.layout, fingerprint)
        self._window_bytes = size = fit_window_bytes(memory.layout, config.pool.window_bytes)
        self._packing = Packing(memory, self._names, size)
        num_cores = len(os.sched_getaffinity(0))
        num_readers = config.pool.num_read_lanes or min(8, max(2, num_cores // 2))
        num_lanes = _NUM_WRITE_LANES + num_readers
        offsets = range(_LABELS_BYTES, _LABELS_BYTES + num_lanes * size, size)
        self.client = StoreClient(
            config, offsets.stop, num_lanes + 1, max_fetches=-(-num_readers // 2)
        )
        self._staging = torch.frombuffer(self.client.buffer, dtype=torch.uint8)
        self._on_gpu = memory.device.type == "cuda"
        pin(self._staging, memory.device, "the pool's buffer")
        slots = [StagingSlot(at, self._staging[at : at + size]) for at in offsets]
        self._writers = WindowLanes(slots[:_NUM_WRITE_LANES], memory.device, priority=0)
        self._readers = WindowLanes(slots[_NUM_WRITE_LANES:], memory.device, priority=-1)
        self._jobs: queue.SimpleQueue[tuple[PoolJob, torch.cuda.Event | None]] = queue.SimpleQueue()
        self._reports: queue.SimpleQueue[PoolReport] = queue.SimpleQueue()
        if links:
            links.serve("pieces", self._take_pieces)
        threading.Thread(target=self._work, name="baton-pool", daemon=True).start()

    def submit(self, jobs: Iterable[PoolJob]) -> None:
        """From the model's thread, once the step that completes their blocks is queued."""
        for job in jobs:
            queued = record_event(self.memory.device)
            if isinstance(job, PoolWrite):
                self._writes.add(WriteSource(job, queued, self.memory, self._host_copier))
            self._jobs.put((job, queued))

    def take_reports(self) -> list[PoolReport]:
        return [self._reports.get() for _ in range(self._reports.qsize())]

    def read(
        self, job: PullJob, is_wanted: Callable[[], bool], shared: SharedPull | None = None
    ) -> int:
        """Fill the job's blocks beyond its held rows. Returns the bytes that this rank read.

        Raises PoolError, or RankLinkError.
        """
        end = ChainLink(job.num_tokens, job.key, job.chain[-1])
        names, first_row = self._find_format(end), job.copied.stop
        packing = Packing(self.memory, names, self._window_bytes)
        lacking = [link for link in names.row_links(end, job.chain) if link.num_tokens > first_row]
        windows: Iterable[Window] = chain(
            packing.state_windows(end, job.blocks, is_write=False),
            packing.row_windows(lacking, job.blocks, False, first_row),
        )
        awaited: list[str] = []
        if shared:
            windows = packing.share_out(windows, shared.members, shared.number, awaited)
        windows = chain([Window([names.of(MARKER, end)], 0, _NO_COPIES)], windows)
        try:
            moved_bytes = self._readers.move(partial(self._read_window, is_wanted, shared), windows)
        except PoolError as error:
            if error.outcome != StoreOutcome.REJECTED:
                raise
            if not self.client.call("exist", [names.of(MARKER, end)])[0]:
                # It was superseded under this read, and its successor needs the rows.
                raise PoolError(StoreOutcome.MISSING) from None
            # Its rows too: whoever computes it again would take them for sound, and skip them.
            self.client.call("remove", names.of_entry(end, job.chain))
            raise
        if shared:
            shared.wait_for(awaited)
        return moved_bytes

    def accept(self, job: PullJob, objects: Objects, staged: torch.Tensor) -> None:
        """Write a window that another rank has read."""
        self._scatter(self._packing.window_of(objects, job.blocks), staged)

    def finish_device_work(self) -> None:
        finish_queued_work(self.memory.device)

    def _work(self) -> None:
        if self._on_gpu:
            torch.cuda.set_device(self.memory.device)
        while True:
            job, queued = self._jobs.get()
            error, moved_bytes, started = "", 0, time.perf_counter()
            try:
                if queued is not None:
                    queued.synchronize()
                moved_bytes = self._run(job)
            except (PoolError, RankLinkError) as failure:
                error = str(failure)
            except Exception as failure:
                logger.exception("a pool job failed")
                error = repr(failure)
            self._reports.put(PoolReport(job.id, error, moved_bytes, time.perf_counter() - started))
            self._on_progress()

    def _run(self, job: PoolJob) -> int:
        match job:
            case PoolWrite():
                return self._write(job)
            case Purge():
                if not self.client.call("purge", self._names.fingerprint):
                    raise PoolError(StoreOutcome.FULL)
            case Remove() if self.memory.rank == 0:
                self.client.call("remove", job.names)
            case Distrust() if self.memory.rank == 0:
                self.client.call("distrust", job.writer)
                for marker in job.markers:
                    if self.client.call("get", [marker], 0, 0) == StoreOutcome.REJECTED:
                        self.client.call("remove", [marker])
        return 0

    def _find_format(self, end: ChainLink) -> ObjectNames:
        formats = [self._names.in_format(version) for version in SPAN_TOKENS]
        found = self.client.call("exist", [names.of(MARKER, end) for names in formats])
        if not any(found):
            raise PoolError(StoreOutcome.MISSING)
        return formats[list(found).index(True)]

    def _read_window(
        self,
        is_wanted: Callable[[], bool],
        shared: SharedPull | None,
        window: Window,
        slot: StagingSlot,
    ) -> int:
        if not is_wanted():
            raise InterruptedError(WITHDRAWN)
        outcome = self.client.call("get", window.names, slot.offset, window.size)
        if outcome != StoreOutcome.DONE:
            raise PoolError(outcome)
        staged = slot.bytes[: window.staged_bytes]
        self._scatter(window, staged)
        if shared:
            shared.send(window.others, window.names[0], window.objects, staged)
        return len(window.names) * window.size

    def _scatter(self, window: Window, on_host: torch.Tensor) -> None:
        staged = on_host.to(self.memory.device, non_blocking=True)
        window.scatter(staged)
        self.finish_device_work()

    def _write(self, job: PoolWrite) -> int:
        end, names = ChainLink(job.num_tokens, job.key, job.chain[-1]), self._names
        source = self._writes.get(job.id, 0.0)
        packing, blocks = Packing(source.memory, names, self._window_bytes), source.blocks
        written = packing.written_rows(names.row_links(end, job.chain))
        rows = list(written)
        states = list(packing.state_windows(end, blocks, is_write=True))
        heads = [name for window in states for name in window.names]
        wanted = heads + rows
        held = set(compress(wanted, self.client.call("exist", wanted))) if wanted else set()
        lacking = sorted({link for name, link in written.items() if name not in held})
        states = [window for window in states if not held.issuperset(window.names)]
        span = names.span_tokens
        first_row = (lacking[0].num_tokens - 1) // span * span if lacking else job.num_tokens
        if (states or lacking) and not source.is_sound(first_row):
            raise PoolError(StoreOutcome.REJECTED)
        windows = chain(packing.row_windows(lacking, blocks, True, first_row), states)
        write_window = partial(self._write_window, source, first_row)
        moved_bytes = self._writers.move(write_window, windows)
        if self.memory.rank == 0:
            self._put(list(job.labels), 0, 0, job.writer)
            rows += job.labels
        # The store evicts what was touched longest ago: this way, a state goes before its rows.
        for touched in (heads, rows):
            if touched and not all(self.client.call("exist", touched)):
                raise PoolError(StoreOutcome.MISSING)
        return moved_bytes

    def _write_window(
        self, source: WriteSource, first_row: int, window: Window, slot: StagingSlot
    ) -> int:
        device = source.memory.device
        if device.type == "cuda":
            packed = torch.zeros(window.staged_bytes, dtype=torch.uint8, device=device)
            window.gather(packed)
            slot.bytes[: window.staged_bytes].copy_(packed, non_blocking=True)
            self.finish_device_work()
        elif window.others:
            window.gather(slot.bytes)
        else:
            self.client.fill_buffer(slot.offset, window.list_pieces())
        if window.others:
            assert self._links is not None
            asked = "pieces", source.job.id, window.objects, first_row
            for pieces in self._links.call(window.others, _PIECES_SECONDS, *asked):
                if pieces is None:
                    raise PoolError(StoreOutcome.REJECTED)
                pieces.place(slot.bytes)
        self._put(window.names, slot.offset, window.size, source.job.writer)
        return len(window.names) * window.size

    def _take_pieces(self, job_id: int, objects: Objects, first_row: int) -> Pieces | None:
        """For the rank that writes `objects`. None if the host tier's copy is damaged.

        The blocks are still pinned, since that rank has not reported.
        """
        source = self._writes.get(job_id, _PIECES_SECONDS)
        if source.queued is not None:
            source.queued.synchronize()
        if not source.is_sound(first_row):
            return None
        with torch.inference_mode():
            packing = Packing(source.memory, self._names, self._window_bytes)
            return packing.take_pieces(objects, source.blocks)

    def _put(self, names: list[str], offset: int, size: int, writer: str) -> None:
        for seconds in _FULL_PAUSES_SECONDS:
            if self.client.call("put", names, offset, size, writer) == StoreOutcome.DONE:
                return
            time.sleep(seconds)
        raise PoolError(StoreOutcome.FULL)

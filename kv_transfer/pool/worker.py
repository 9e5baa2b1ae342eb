"""One rank's reads and writes of the pool, all off the model's thread."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable
from itertools import chain

import torch
from torch import Tensor

from cluster_api.config import Config
from kv_transfer.messages import Distrust, PoolJob, PoolReport, PoolWrite, PullJob, Purge
from kv_transfer.pool.client import PoolError, StoreClient
from kv_transfer.pool.names import MARKER, ChainLink
from kv_transfer.pool.objects import TRAILER_BYTES, StoreOutcome
from kv_transfer.pool.packing import Packing, Window
from kv_transfer.pool.parts import names_for
from kv_transfer.worker.memory import CacheMemory

logger = logging.getLogger(__name__)

# A full store makes room only once a put has failed.
_FULL_PAUSES_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.0)


class PoolWorker:
    """Owns one rank's store client, and the thread that runs its pool jobs in order.

    The model's thread submits jobs, and pulls' threads read. The first half of the client's buffer
    is for writes, the second for reads. Every job gives exactly one report.
    """

    def __init__(
        self, config: Config, memory: CacheMemory, fingerprint: str, on_progress: Callable[[], None]
    ) -> None:
        self.memory, self._on_progress = memory, on_progress
        self._names = names_for(memory.layout, fingerprint)
        self._packing = Packing(memory, self._names, config.pool.window_bytes)
        self._half = self._packing.window_bytes
        self.client = StoreClient(config, 2 * self._half)
        self._staging = torch.frombuffer(self.client.buffer, dtype=torch.int64)
        self._on_gpu = memory.device.type == "cuda"
        if self._on_gpu:
            # CUDA keeps a failure for the thread's next kernel to raise, so this one has no next.
            pinning = threading.Thread(target=self._pin_staging)
            pinning.start()
            pinning.join()
        self._reading = threading.Lock()
        self._jobs: queue.SimpleQueue[tuple[PoolJob, torch.cuda.Event | None]] = queue.SimpleQueue()
        self._reports: queue.SimpleQueue[PoolReport] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="baton-pool", daemon=True).start()

    def submit(self, jobs: Iterable[PoolJob]) -> None:
        """From the model's thread, once the step that completes their blocks is queued."""
        for job in jobs:
            self._jobs.put((job, self._record_event()))

    def take_reports(self) -> list[PoolReport]:
        return [self._reports.get() for _ in range(self._reports.qsize())]

    def read(self, job: PullJob, is_wanted: Callable[[], bool]) -> int:
        """Fill the job's blocks beyond its held rows. Returns the bytes, or raises PoolError."""
        end, moved_bytes = ChainLink(job.num_tokens, job.key, job.chain[-1]), 0
        links = self._names.row_links(end, job.chain)
        lacking = [link for link in links if link.num_tokens > job.copied.stop]
        try:
            with self._reading:
                self._get([self._names.of(MARKER, end)], 0)
            for window in chain[Window](
                self._packing.state_windows(end, job.blocks, is_write=False),
                self._packing.row_windows(lacking, job.blocks, is_write=False),
            ):
                if not is_wanted():
                    raise InterruptedError("the request ended")
                with self._reading:
                    self._get(window.names, window.size)
                    staged = self._staged(window, self._half)
                    staged = staged.to(self.memory.device, non_blocking=True)
                    window.scatter(staged[:, : window.size // 8])
                    self.finish_device_work()
                moved_bytes += len(window.names) * window.size
        except PoolError as error:
            if error.outcome == StoreOutcome.REJECTED:
                # Its rows too: whoever computes it again would take them for sound, and skip them.
                self.client.call("remove", self._names.of_entry(end, job.chain))
            raise
        return moved_bytes

    def finish_device_work(self) -> None:
        if event := self._record_event():
            event.synchronize()

    def _pin_staging(self) -> None:
        torch.cuda.set_device(self.memory.device)
        cudart = torch.cuda.cudart()
        status = cudart.cudaHostRegister(self._staging.data_ptr(), 2 * self._half, 0)
        if status != cudart.cudaError.success:
            logger.warning("the pool's buffer cannot be pinned (%s), so copies are slower", status)

    def _record_event(self) -> "torch.cuda.Event | None":
        if not self._on_gpu:
            return None
        event = torch.cuda.Event(blocking=True)  # waiting for it leaves the core free
        event.record()
        return event

    def _work(self) -> None:
        if self._on_gpu:
            torch.cuda.set_device(self.memory.device)
            torch.cuda.set_stream(torch.cuda.Stream())
        while True:
            job, queued = self._jobs.get()
            error, moved_bytes = "", 0
            try:
                if queued is not None:
                    queued.synchronize()
                with torch.inference_mode():
                    moved_bytes = self._run(job)
            except PoolError as failure:
                error = str(failure)
            except Exception as failure:
                logger.exception("a pool job failed")
                error = repr(failure)
            self._reports.put(PoolReport(job.id, error, moved_bytes))
            self._on_progress()

    def _run(self, job: PoolJob) -> int:
        match job:
            case PoolWrite():
                return self._write(job)
            case Purge():
                self.client.call("purge", self._names.prefix)
            case Distrust() if self.memory.rank == 0:
                self.client.call("distrust", job.writer)
                for marker in (self._names.of(MARKER, ChainLink(*entry)) for entry in job.entries):
                    if self.client.call("get", [marker], 0, 0) == StoreOutcome.REJECTED:
                        self.client.call("remove", [marker])
        return 0

    def _write(self, job: PoolWrite) -> int:
        end = ChainLink(job.num_tokens, job.key, job.chain[-1])
        links, parts = self._names.row_links(end, job.chain), self._packing.written_row_parts()
        rows = [self._names.of(part, link) for link in links for part in parts]
        found = self.client.call("exist", rows) if rows else []
        lacking = [
            links[i] for i in sorted({i // len(parts) for i, f in enumerate(found) if not f})
        ]
        states = self._packing.state_windows(end, job.blocks, is_write=True)
        moved_bytes = self._put_all(
            self._packing.row_windows(lacking, job.blocks, True), job.writer
        )
        moved_bytes += self._put_all(
            (window for window in states if not all(self.client.call("exist", window.names))),
            job.writer,
        )
        if self.memory.rank == 0:
            marker = self._names.of(MARKER, end)
            self._put([marker], 0, job.writer)
            rows.append(marker)
        # The store evicts what was touched longest ago: this way, a state goes before its rows.
        if rows and not all(self.client.call("exist", rows)):
            raise PoolError(StoreOutcome.MISSING)
        return moved_bytes

    def _put_all(self, windows: Iterable[Window], writer: str) -> int:
        moved_bytes = 0
        for window in windows:
            packed = window.gather()
            if self._on_gpu:  # only a whole buffer goes to the host without waiting
                packed = torch.nn.functional.pad(packed, (0, TRAILER_BYTES // 8))
            self._staged(window, 0)[:, : packed.shape[1]].copy_(packed, non_blocking=True)
            self.finish_device_work()
            self._put(window.names, window.size, writer)
            moved_bytes += len(window.names) * window.size
        return moved_bytes

    def _put(self, names: list[str], size: int, writer: str) -> None:
        for seconds in _FULL_PAUSES_SECONDS:
            if self.client.call("put", names, 0, size, writer) == StoreOutcome.DONE:
                return
            time.sleep(seconds)
        raise PoolError(StoreOutcome.FULL)

    def _get(self, names: list[str], size: int) -> None:
        if (outcome := self.client.call("get", names, self._half, size)) != StoreOutcome.DONE:
            raise PoolError(outcome)

    def _staged(self, window: Window, offset: int) -> Tensor:
        stride = (window.size + TRAILER_BYTES) // 8
        return self._staging[offset // 8 :][: len(window.names) * stride].view(-1, stride)

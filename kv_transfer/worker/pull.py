"""One rank's share of one pull."""

import logging
import queue
import time
from collections.abc import Hashable
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cluster_api.proto.snapshot_pb2 import Offer
from kv_transfer.layout import Layout
from kv_transfer.messages import PullJob, PullReport
from kv_transfer.mooncake.transport import TransferError
from kv_transfer.worker.exchange import SharedPull
from kv_transfer.worker.links import RankLinkError
from kv_transfer.worker.memory import CacheMemory
from kv_transfer.worker.read_pool import StagedReadPool
from kv_transfer.worker.reads import SnapshotRead, plan_share

logger = logging.getLogger(__name__)


class PeerPull:
    """Owns one job's destination blocks while `run` runs, on the pull's own thread.

    Bytes reach those blocks only after their checksums have passed, and never after `run` returns.
    """

    def __init__(
        self,
        job: PullJob,
        memory: CacheMemory,
        lanes: StagedReadPool,
        fingerprint: str,
        window_bytes: int,
        shared: SharedPull | None = None,
    ) -> None:
        """With `shared`, other ranks may write to the blocks until it is closed."""
        self._job, self._memory, self._lanes = job, memory, lanes
        self._fingerprint, self._window_bytes = fingerprint, window_bytes
        self._offers: queue.SimpleQueue[Offer] = queue.SimpleQueue()
        self._shared, self._num_parts, self._withdrawn = shared, 0, ""
        self._awaited: list[Hashable] = []
        self._moved_bytes, self._seconds = 0, 0.0

    def add_offer(self, offer: Offer) -> None:
        """From any thread. An offer with an error stops the pull after the reads in progress."""
        self._withdrawn = self._withdrawn or offer.error
        self._offers.put(offer)

    def run(self) -> PullReport:
        """Blocks until the job's blocks are complete, or nothing more will be written to them."""
        job, error = self._job, ""
        try:
            self._memory.copy_rows(job.held, job.blocks, job.copied)
            self._memory.clear_page_ends(job.blocks, job.num_tokens)
            self._finish_device_work()
            if self._shared:
                self._shared.open(self._accept_shared, self.add_offer)
            next_row = 0
            while next_row < job.num_tokens:
                offer = self._offers.get()
                self._check(offer, next_row)
                self._read_part(offer)
                next_row = offer.end_row
            if self._shared:
                started = time.perf_counter()
                self._shared.wait_for(self._awaited)
                self._seconds += time.perf_counter() - started
        except (TransferError, RankLinkError) as failure:
            error = str(failure)
        except Exception as failure:
            logger.exception("pull %s failed", job.attempt_id)
            error = repr(failure)
        return PullReport(job.attempt_id, error, self._moved_bytes, self._seconds)

    def _check(self, offer: Offer, next_row: int) -> None:
        if offer.error:
            raise TransferError(offer.error)
        if offer.fingerprint != self._fingerprint:
            raise TransferError("the offer is of other weights or another cache layout")
        if (offer.key, offer.num_tokens) != (self._job.key, self._job.num_tokens):
            raise TransferError("the offer is of other tokens")
        last_start = next_row or self._job.copied.stop
        is_next = next_row <= offer.first_row <= last_start
        if not (offer.shards and is_next and offer.first_row < offer.end_row <= offer.num_tokens):
            raise TransferError("the offer skips a part")

    def _read_part(self, offer: Offer) -> None:
        started = time.perf_counter()
        own, shared = self._memory.slice, self._shared
        members, turn = (shared.members, shared.number + self._num_parts) if shared else ([own], 0)
        place = self._job.copied.stop, self._window_bytes
        reads, awaited = plan_share(own, members, offer, *place, turn)
        self._awaited += awaited
        self._num_parts += 1
        peer = offer.shards[0].endpoint
        futures = [self._lanes.submit(read, partial(self._on_read, read), peer) for read in reads]
        wait(futures, return_when=FIRST_EXCEPTION)
        begun = [future for future in futures if not future.cancel()]
        wait(begun)
        self._seconds += time.perf_counter() - started
        for future in begun:
            future.result()
        self._moved_bytes += sum(read.num_bytes for read in reads)

    def _on_read(self, read: SnapshotRead, staged: Tensor) -> None:
        if self._withdrawn:
            raise TransferError(self._withdrawn)
        self._accept(read, staged)
        if self._shared and read.others:
            self._shared.send(read.others, read.label, _with_layout(read, Layout(())), staged)

    def _accept_shared(self, read: SnapshotRead, staged: Tensor) -> None:
        self._accept(_with_layout(read, self._memory.layout), staged)

    def _accept(self, read: SnapshotRead, staged: Tensor) -> None:
        staged = staged.to(self._memory.device, non_blocking=True)
        self._verify(read, staged)
        self._memory.scatter(read.content, staged, self._job.blocks, self._job.num_tokens)
        self._finish_device_work()

    def _verify(self, read: SnapshotRead, staged: Tensor) -> None:
        checksums = self._memory.checksums_of(read.content, staged, self._job.key)
        if not np.array_equal(checksums, read.checksums):
            where = "rows" if read.content.strand else "state"
            raise TransferError(f"checksum mismatch in the {where}")

    def _finish_device_work(self) -> None:
        if self._memory.device.type == "cuda":
            torch.cuda.current_stream().synchronize()


def _with_layout(read: SnapshotRead, layout: Layout) -> SnapshotRead:
    """A read goes to other ranks without its layout, which is large and which they have."""
    content = read.content._replace(source=replace(read.content.source, layout=layout))
    return replace(read, pieces=[], content=content)

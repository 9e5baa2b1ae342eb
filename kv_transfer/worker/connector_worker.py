"""The part of kv_transfer that runs beside the model, once for each rank."""

import logging
import queue
import threading
from collections.abc import Callable
from dataclasses import replace

import torch

from cluster_api.config import Config
from cluster_api.proto.snapshot_pb2 import Shard
from kv_transfer.messages import LateShard, PullJob, PullReport, RankJobs, RankResults
from kv_transfer.mooncake.transport import MooncakeTransport
from kv_transfer.pool.packing import fit_window_bytes
from kv_transfer.pool.pull import PoolPull
from kv_transfer.pool.worker import PoolWorker
from kv_transfer.worker.exchange import RankExchange, SharedPull
from kv_transfer.worker.host_copies import BatchCopy, HostCopier
from kv_transfer.worker.host_memory import HostMemory
from kv_transfer.worker.links import AllGather, RankLinks
from kv_transfer.worker.memory import CacheMemory
from kv_transfer.worker.pull import PeerPull
from kv_transfer.worker.read_pool import StagedReadPool
from kv_transfer.worker.readiness import check_own_read, with_nearest_devices
from kv_transfer.worker.reads import min_window_bytes

logger = logging.getLogger(__name__)


class SnapshotConnectorWorker:
    """Owns one rank's Mooncake server, read pool, pool client and running pulls.

    The model's thread calls it, in the order of a step. Each pull runs on a thread of its own, and
    gives exactly one report however it ends: the scheduler keeps its blocks until then.
    """

    def __init__(
        self,
        config: Config,
        memory: CacheMemory,
        fingerprint: str,
        host: HostMemory,
        batch_copy: BatchCopy,
        all_gather: AllGather,
    ) -> None:
        config = with_nearest_devices(config, memory.device)
        self._memory, self._fingerprint = memory, fingerprint
        if self._on_gpu:
            from kv_transfer.worker import kernels

            kernels.load(memory.device)
        self._progress_listeners: list[Callable[[], None]] = []
        self._server = MooncakeTransport(config.transfer, config.reachable_host)
        for address, num_bytes in memory.allocations().items():
            self._server.register(address, num_bytes)
        if host.spec.num_slots and config.host_cache.is_direct(config.transfer.protocol):
            self._server.register(host.address, host.spec.num_slots * host.spec.slot_bytes)
        self._window_bytes = max(config.transfer.read_bytes, min_window_bytes(memory.layout))
        self._lanes = StagedReadPool(
            config.transfer, config.reachable_host, memory.device, self._window_bytes
        )
        check_own_read(config.transfer, self._server, self._lanes, memory.device)
        self.host_copier = HostCopier(memory, host, batch_copy, self._on_progress)
        # One for all pulls: torch keeps freed memory apart for each stream.
        self._stream = torch.cuda.Stream(memory.device, priority=-1) if self._on_gpu else None
        links = None
        if memory.num_ranks > 1:
            links = RankLinks(config.reachable_host, all_gather, self._use_own_stream)
        self._exchange: RankExchange | None = None
        # On one host a peer's memory is nearer than another rank's copy.
        self._shares_peers_bytes = config.transfer.protocol != "nvlink_intra"
        if links and config.transfer.share_reads:
            pooled = fit_window_bytes(memory.layout, config.pool.window_bytes) * config.pool.is_used
            if largest := max(pooled, self._window_bytes * self._shares_peers_bytes):
                self._exchange = RankExchange.join(memory, largest, links, all_gather)
        self._pool: PoolWorker | None = None
        if config.pool.is_used:
            self._pool = PoolWorker(
                config, memory, fingerprint, self._on_progress, self.host_copier, links
            )
        self._pulls: dict[str, PeerPull | PoolPull] = {}
        self._finished: queue.SimpleQueue[PullReport] = queue.SimpleQueue()
        self._results = RankResults()
        self._reported_quarantine = 0

    def add_progress_listener(self, listener: Callable[[], None]) -> None:
        """`listener` is called from a transfer's thread when the transfer ends."""
        self._progress_listeners.append(listener)

    def start_pulls(self, jobs: RankJobs) -> None:
        """Before the step's forward pass, so that bytes move while it runs."""
        self.host_copier.submit(job for job in jobs.host if not job.is_save)
        for job in jobs.pulls:
            is_shared = job.chain or self._shares_peers_bytes
            shared = self._exchange.begin() if self._exchange and is_shared else None
            pull = self._pulls[job.attempt_id] = self._make_pull(job, shared)
            # The held rows may come from a step that the GPU has not finished.
            queued = torch.cuda.current_stream().record_event() if self._on_gpu else None
            threading.Thread(
                target=self._run, args=(job.attempt_id, pull, shared, queued), daemon=True
            ).start()
        for offer in jobs.offers:
            if running := self._pulls.get(offer.lease_id):
                running.add_offer(offer)

    def seal(self, jobs: RankJobs) -> None:
        """After the forward pass, whose rows and state the offers may name."""
        for offer in jobs.seals:
            shard: Shard | LateShard
            if copies := jobs.on_host.get(offer.lease_id):
                shard = self.host_copier.host.seal(self._server.endpoint, offer, copies)
            else:
                shard = self._memory.seal(
                    self._server.endpoint,
                    [group.block_ids for group in offer.groups],
                    range(offer.first_row, offer.end_row),
                    offer.key if offer.end_row == offer.num_tokens else None,
                )
            self._results.shards.append((offer.lease_id, offer.first_row, self._memory.rank, shard))
        self.host_copier.submit(job for job in jobs.host if job.is_save)
        if self._pool:
            self._pool.submit(jobs.pool)

    def take_finished_pulls(self) -> list[PullReport]:
        reports = [self._finished.get() for _ in range(self._finished.qsize())]
        for report in reports:
            del self._pulls[report.attempt_id]
        self._results.pulls += reports
        return reports

    def take_rank_results(self) -> RankResults | None:
        results, quarantined = self._results, self._lanes.quarantined_bytes
        results.pool = self._pool.take_reports() if self._pool else []
        results.host = self.host_copier.take_reports()
        has_news = results.host or results.shards or results.pulls or results.pool
        if not (has_news or quarantined or self._reported_quarantine):
            return None
        results.quarantined_bytes = self._reported_quarantine = quarantined
        self._results = RankResults()
        return results

    @property
    def _on_gpu(self) -> bool:
        return self._memory.device.type == "cuda"

    def _use_own_stream(self) -> None:
        if self._stream is not None:
            torch.cuda.set_device(self._memory.device)
            torch.cuda.set_stream(self._stream)

    def _make_pull(self, job: PullJob, shared: SharedPull | None) -> PeerPull | PoolPull:
        if self._pool and job.chain:
            return PoolPull(job, self._pool, shared)
        memory, lanes = self._memory, self._lanes
        return PeerPull(job, memory, lanes, self._fingerprint, self._window_bytes, shared)

    def _run(
        self,
        attempt_id: str,
        pull: PeerPull | PoolPull,
        shared: SharedPull | None,
        queued: "torch.cuda.Event | None",
    ) -> None:
        try:
            self._use_own_stream()
            if queued is not None:
                queued.synchronize()
            with torch.inference_mode():
                report = pull.run()
        except Exception as error:
            logger.exception("pull %s failed", attempt_id)
            report = PullReport(attempt_id, repr(error), 0, 0.0)
        if shared:
            report = replace(report, error=shared.close(report.error))
        self._finished.put(report)
        self._on_progress()

    def _on_progress(self) -> None:
        for listener in self._progress_listeners:
            listener()

"""The part of kv_transfer that runs beside the model, once for each rank."""

import queue
import threading
from collections.abc import Callable

import torch

from cluster_api.config import Config
from kv_transfer.messages import PullReport, RankJobs, RankResults
from kv_transfer.mooncake.transport import MooncakeTransport
from kv_transfer.pool.pull import PoolPull
from kv_transfer.pool.worker import PoolWorker
from kv_transfer.worker.memory import CacheMemory
from kv_transfer.worker.pull import PeerPull
from kv_transfer.worker.read_pool import StagedReadPool
from kv_transfer.worker.reads import min_window_bytes


class SnapshotConnectorWorker:
    """Call its methods from the model's thread, in the order of a step."""

    on_progress: Callable[[], None] = staticmethod(lambda: None)
    """Called when a transfer ends. A host in the same process sets it to wake its engine."""

    def __init__(self, config: Config, memory: CacheMemory, fingerprint: str) -> None:
        self._memory, self._fingerprint = memory, fingerprint
        self._server = MooncakeTransport(config.transfer, config.reachable_host)
        for address, num_bytes in memory.allocations().items():
            self._server.register(address, num_bytes)
        self._window_bytes = max(config.transfer.read_bytes, min_window_bytes(memory.layout))
        self._lanes = StagedReadPool(
            config.transfer, config.reachable_host, memory.device, self._window_bytes
        )
        self._pool: PoolWorker | None = None
        if config.pool.is_used:
            self._pool = PoolWorker(
                config, memory, fingerprint, lambda: SnapshotConnectorWorker.on_progress()
            )
        # One for all pulls: torch keeps freed memory apart for each stream.
        self._stream = torch.cuda.Stream(memory.device, priority=-1) if self._on_gpu else None
        if self._on_gpu:
            placeholder = [[0]] * (max(memory.groups) + 1)
            memory.copy_rows(placeholder, placeholder, range(1))  # compiles the kernel
        self._pulls: dict[str, PeerPull | PoolPull] = {}
        self._finished: queue.SimpleQueue[PullReport] = queue.SimpleQueue()
        self._answers = RankResults()
        self._reported_quarantine = 0

    def start_pulls(self, orders: RankJobs) -> None:
        """Before the step's forward pass, so that bytes move while it runs."""
        for job in orders.pulls:
            pull = (
                PoolPull(job, self._pool)
                if self._pool and job.chain
                else PeerPull(job, self._memory, self._lanes, self._fingerprint, self._window_bytes)
            )
            self._pulls[job.attempt_id] = pull
            # The held rows may come from a step that the GPU has not finished.
            queued = torch.cuda.current_stream().record_event() if self._on_gpu else None
            threading.Thread(target=self._run, args=(pull, queued), daemon=True).start()
        for offer in orders.offers:
            if running := self._pulls.get(offer.lease_id):
                running.add_offer(offer)

    def seal(self, orders: RankJobs) -> None:
        """After the forward pass, whose rows and state the offers may name."""
        for offer in orders.seals:
            shard = self._memory.seal(
                self._server.endpoint,
                [group.block_ids for group in offer.groups],
                range(offer.first_row, offer.end_row),
                offer.key if offer.end_row == offer.num_tokens else None,
            )
            self._answers.shards.append((offer.lease_id, offer.first_row, self._memory.rank, shard))
        if self._pool:
            self._pool.submit(orders.pool)

    def take_finished_pulls(self) -> list[PullReport]:
        reports = [self._finished.get() for _ in range(self._finished.qsize())]
        for report in reports:
            del self._pulls[report.attempt_id]
        self._answers.pulls += reports
        return reports

    def take_answers(self) -> RankResults | None:
        answers, quarantined = self._answers, self._lanes.quarantined_bytes
        answers.pool = self._pool.take_reports() if self._pool else []
        has_news = answers.shards or answers.pulls or answers.pool
        if not (has_news or quarantined or self._reported_quarantine):
            return None
        answers.quarantined_bytes = self._reported_quarantine = quarantined
        self._answers = RankResults()
        return answers

    @property
    def _on_gpu(self) -> bool:
        return self._memory.device.type == "cuda"

    def _run(self, pull: PeerPull | PoolPull, queued: "torch.cuda.Event | None") -> None:
        if queued is not None and self._stream is not None:
            torch.cuda.set_device(self._memory.device)
            torch.cuda.set_stream(self._stream)
            queued.synchronize()
        with torch.inference_mode():
            self._finished.put(pull.run())
        SnapshotConnectorWorker.on_progress()

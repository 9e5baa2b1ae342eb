"""One rank's share of one pull from the pool."""

import logging
import time
from functools import partial

from cluster_api.proto.snapshot_pb2 import Offer
from kv_transfer.messages import PullJob, PullReport
from kv_transfer.pool.client import PoolError
from kv_transfer.pool.worker import PoolWorker
from kv_transfer.worker.exchange import SharedPull
from kv_transfer.worker.links import RankLinkError

logger = logging.getLogger(__name__)


class PoolPull:
    """To its caller, the same as a pull from a peer."""

    def __init__(self, job: PullJob, pool: PoolWorker, shared: SharedPull | None = None) -> None:
        self._shared = shared
        self._job, self._pool, self._is_withdrawn = job, pool, False

    def add_offer(self, offer: Offer) -> None:
        self._is_withdrawn |= bool(offer.error)

    def run(self) -> PullReport:
        job, memory, started = self._job, self._pool.memory, time.perf_counter()
        error, moved_bytes = "", 0
        try:
            memory.copy_rows(job.held, job.blocks, job.copied)
            memory.clear_page_ends(job.blocks, job.num_tokens)
            if self._shared:
                self._shared.open(partial(self._pool.accept, job), self.add_offer)
            moved_bytes = self._pool.read(job, lambda: not self._is_withdrawn, self._shared)
        except (PoolError, RankLinkError, InterruptedError) as failure:
            error = str(failure)
        except Exception as failure:
            logger.exception("pull %s failed", job.attempt_id)
            error = repr(failure)
        self._pool.finish_device_work()
        return PullReport(job.attempt_id, error, moved_bytes, time.perf_counter() - started)

"""The rollout record, on which routers agree through their workers."""

import asyncio
import logging
import time
from collections import Counter

from cluster_api.proto.rollout_pb2 import RolloutRecord, SetRolloutRequest, Shares
from cluster_api.proto.worker_pb2 import Command, Report
from cluster_api.rollout import merge_records
from router.rollout.shares import complete_shares, effective_percents
from router.workers.fleet import Fleet, WorkerHandle

logger = logging.getLogger(__name__)


class RolloutKeeper:
    """Keeps one router's record equal to every worker's. Called only on the router's event loop.

    Routers have no links to each other and no disk, but all reach every worker. A worker reports
    its record to each router that connects, and to all whenever it changes. So the shares last for
    as long as any one router or worker does.
    """

    def __init__(self, fleet: Fleet, record: RolloutRecord) -> None:
        """`record` changes in place."""
        self._fleet, self.record = fleet, record
        self.is_stored = asyncio.Event()
        """Set once a worker has reported the last change that was made here."""
        fleet.add_inspector(self._inspect)

    def percents(self) -> dict[str, float]:
        """Of new sessions, for each version that can answer."""
        serving = self._fleet.serving()
        decoders = [worker for worker in serving if worker.hello.role == "decode"] or serving
        return effective_percents(self.record, Counter(worker.weights for worker in decoders))

    def change(self, request: SetRolloutRequest) -> None:
        """Raises ValueError, and then changes nothing."""
        now, previous = self.percents(), self.record.previous
        if request.rollback:
            shares = self._rollback_shares(now, request.moves_sessions)
        else:
            shares = complete_shares(request.shares, now)
            # A rollout begins when one version has all. Its later steps keep that to go back to.
            whole = {version: 100.0 for version, percent in now.items() if percent > 99.9999}
            is_leaving = any(shares.percents.get(version, 0) < 100 for version in whole)
            is_going_back = any(shares.percents.get(version) for version in previous.percents)
            if is_leaving and not is_going_back:
                previous = Shares(percents=whole)
        revision = self.record.revision + 1
        self.is_stored.clear()
        self._adopt(
            RolloutRecord(shares=shares, previous=previous, set_at=time.time(), revision=revision)
        )

    def _rollback_shares(self, now: dict[str, float], moves_sessions: bool) -> Shares:
        percents = dict(self.record.previous.percents)
        if self.record.shares.by_workers and len(now) > 1 and now.keys().isdisjoint(percents):
            percents = {next(iter(now)): 100.0}  # one upgrade has followed another
        if not percents:
            raise ValueError("no rollout has begun, so there is nothing to go back to")
        if now.keys().isdisjoint(percents):
            raise ValueError(f"no ready decode worker has the weights {min(percents)} any more")
        return Shares(percents=percents, moves_sessions=moves_sessions)

    def _inspect(self, worker: WorkerHandle, report: Report) -> None:
        if not report.HasField("rollout"):
            return
        if report.rollout != self.record and not self._adopt(report.rollout):
            worker.send(Command(rollout=self.record))
        if report.rollout.revision == self.record.revision:
            self.is_stored.set()

    def _adopt(self, other: RolloutRecord) -> bool:
        """Whether it brought anything new, of which every worker is then told."""
        merged = merge_records(self.record, other)
        if merged == self.record:
            return False
        if merged.shares != self.record.shares:
            shares = "by workers" if merged.shares.by_workers else dict(merged.shares.percents)
            logger.info("shares of new sessions, revision %d: %r", merged.revision, shares)
        self.record.CopyFrom(merged)
        command = Command(rollout=merged)
        for worker in self._fleet.connected():
            worker.send(command)
        return True

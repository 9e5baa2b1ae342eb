"""Sharing the read lanes out among peers, so that a peer's failure costs only its own pulls."""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future

import torch
from torch import Tensor

from cluster_api.config.transfer import TransferConfig
from cluster_api.errors import UserError
from kv_transfer.mooncake.transport import TransferError
from kv_transfer.worker.lane import LaneState, ReadLane, ReadTask
from kv_transfer.worker.reads import Read

logger = logging.getLogger(__name__)

_WATCH_SECONDS = 0.1
_REBUILD_SECONDS = 2.0
_IN_SERVICE = (LaneState.STARTING, LaneState.IDLE, LaneState.READING, LaneState.CONSUMING)


class StagedReadPool:
    """Owns the lanes, and each peer's waiting reads. Any thread may submit.

    What must stay true:
    - Every read's future ends.
    - A peer never holds more than its share of lanes, in use and in quarantine together, and that
      share is at most half of the quarantine.
    - The last idle lane goes only to a peer that holds none.
    - All lanes' buffers fit in `quarantine_bytes`, beyond those of a full set in service.
    """

    def __init__(
        self, config: TransferConfig, host: str, device: torch.device, window_bytes: int
    ) -> None:
        """Returns once every lane is built. Raises UserError if one cannot be."""
        self._config, self._host, self._device = config, host, device
        self._window_bytes = window_bytes
        num_quarantined = config.quarantine_bytes // window_bytes
        self._num_in_service = config.num_lanes + 1
        self._max_lanes = self._num_in_service + num_quarantined
        self._peer_share = max(1, min(config.num_lanes, num_quarantined // 2))
        self._changed = threading.Condition()
        self._lanes: list[ReadLane] = []
        self._waiting: dict[str, deque[ReadTask]] = {}
        self._build_error, self._rebuild_at = "", 0.0
        with self._changed:
            self._replenish()
            self._changed.wait_for(lambda: not self._in_state(LaneState.STARTING))
            if self._build_error:
                for lane in self._lanes:
                    lane.inbox.put(None)
                self._changed.wait_for(lambda: not self._lanes)
                raise UserError(f"a read lane could not start: {self._build_error}")
        threading.Thread(target=self._watch, name="baton-lane-watch", daemon=True).start()

    @property
    def quarantined_bytes(self) -> int:
        return self._window_bytes * sum(lane.is_quarantined for lane in list(self._lanes))

    def submit(self, read: Read, consume: Callable[[Tensor], None], peer: str = "") -> Future[None]:
        """`consume` gets the bytes on a lane's thread, and never once the future has failed.

        `peer` names the worker, if it has several endpoints: its ranks fail together.
        """
        task = ReadTask(read, consume, peer or read.endpoint)
        with self._changed:
            self._waiting.setdefault(task.peer, deque()).append(task)
            self._dispatch()
        return task.done

    # For the lanes, on their own threads.

    def on_idle(self, lane: ReadLane) -> None:
        with self._changed:
            lane.state, lane.task = LaneState.IDLE, None
            self._changed.notify_all()
            self._dispatch()

    def on_read(self, lane: ReadLane, error: str) -> bool:
        with self._changed:
            if lane.state is LaneState.READING and not error:
                lane.state = LaneState.CONSUMING
                return True
            if lane.state is LaneState.READING:
                self._fail(lane, error)
            lane.state = LaneState.CLOSING
            self._replenish()
            return False

    def may_retire(self, lane: ReadLane) -> bool:
        with self._changed:
            if lane.state is LaneState.IDLE:
                lane.state = LaneState.CLOSING
                self._replenish()
            return lane.state is LaneState.CLOSING

    def on_closed(self, lane: ReadLane, error: str) -> None:
        with self._changed:
            self._lanes.remove(lane)
            if lane.state is LaneState.STARTING:
                logger.warning("a read lane could not start: %s", error)
                self._build_error, self._rebuild_at = error, time.monotonic() + _REBUILD_SECONDS
            self._changed.notify_all()
            self._dispatch()

    # With the lock held.

    def _in_state(self, *states: LaneState) -> list[ReadLane]:
        return [lane for lane in self._lanes if lane.state in states]

    def _dispatch(self) -> None:
        """The peer that holds the fewest lanes goes first, and equals take turns."""
        idle = self._in_state(LaneState.IDLE)
        held = Counter(lane.task.peer for lane in self._lanes if lane.task)
        while idle and self._waiting:
            peer = min(self._waiting, key=held.__getitem__)
            if held[peer] >= (self._peer_share if len(idle) > 1 else 1):
                return
            tasks = self._waiting.pop(peer)
            task = tasks.popleft()
            if tasks:
                self._waiting[peer] = tasks
            if task.done.set_running_or_notify_cancel():
                task.deadline = time.monotonic() + self._config.timeout_seconds
                lane = idle.pop(0)
                lane.state, lane.task = LaneState.READING, task
                lane.inbox.put(task)
                held[peer] += 1

    def _fail(self, lane: ReadLane, reason: str) -> None:
        """The peer's waiting reads would each cost another lane, so they fail too."""
        assert lane.task is not None
        lane.state = LaneState.STUCK
        self._refuse(lane.task.peer, reason)
        lane.task.done.set_exception(TransferError(reason))

    def _refuse(self, peer: str, reason: str) -> None:
        for task in self._waiting.pop(peer, ()):
            if task.done.set_running_or_notify_cancel():
                task.done.set_exception(TransferError(reason))

    def _replenish(self) -> None:
        if time.monotonic() < self._rebuild_at:
            return
        num_missing = self._num_in_service - len(self._in_state(*_IN_SERVICE))
        for _ in range(min(num_missing, self._max_lanes - len(self._lanes))):
            lane = ReadLane(self, self._config, self._host, self._device, self._window_bytes)
            self._lanes.append(lane)
            threading.Thread(target=lane.run, name="baton-lane", daemon=True).start()

    def _refuse_hopeless(self) -> None:
        """Fail the reads that could only wait for a frozen peer, or for a lane to be built."""
        stuck = Counter(lane.task.peer for lane in self._in_state(LaneState.STUCK) if lane.task)
        num_serving = len(self._in_state(*_IN_SERVICE))
        is_unbuilt = time.monotonic() < self._rebuild_at
        has_no_more = is_unbuilt or not self._in_state(LaneState.CLOSING)
        for peer in list(self._waiting):
            if has_no_more and not num_serving:
                why = f"no lane could start: {self._build_error}"
                self._refuse(peer, why if is_unbuilt else "every lane is waiting on a frozen peer")
            elif stuck[peer] >= (1 if has_no_more and num_serving == 1 else self._peer_share):
                self._refuse(peer, f"{peer} has not answered earlier reads")

    def _watch(self) -> None:
        """Mooncake's calls cannot be interrupted, so a late one is left behind with its lane."""
        while True:
            time.sleep(_WATCH_SECONDS)
            with self._changed:
                for lane in self._in_state(LaneState.READING):
                    if lane.task and time.monotonic() > lane.task.deadline:
                        self._fail(lane, f"{lane.task.read.endpoint} timed out")
                self._replenish()
                self._refuse_hopeless()

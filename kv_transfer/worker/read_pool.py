"""The threads that read from peers, and the memory that they read into.

Bytes never land in the cache directly. A frozen peer can wake and finish a read long after it
failed, so each read goes to a staging buffer, which a failure quarantines. Each lane has a
transport of its own: a call to a frozen peer blocks its transport for up to a minute.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cluster_api.config.transfer import TransferConfig
from kv_transfer.mooncake.transport import MooncakeTransport, TransferError
from kv_transfer.worker.reads import Read

_WATCH_SECONDS = 0.1
_IDLE_SECONDS = 1.0


@dataclass
class _Task:
    read: Read
    consume: Callable[[Tensor], None]
    done: Future[None] = field(default_factory=Future)
    deadline: float = 0.0


@dataclass(eq=False)
class _Lane:
    reading: _Task | None = None
    is_ready: bool = False
    is_stuck: bool = False
    quarantine: list[Tensor] = field(default_factory=list)


class StagedReadPool:
    """Owns the lanes: each is a thread with a transport and a staging buffer.

    Any thread may submit. Every read's future ends, and a buffer that a failed read may still
    write to is never used again.
    """

    def __init__(
        self, config: TransferConfig, host: str, device: torch.device, window_bytes: int
    ) -> None:
        self._config, self._host, self._device = config, host, device
        self._window_bytes = window_bytes
        self._tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._lanes: list[_Lane] = []
        self._replenish()
        threading.Thread(target=self._watch, name="baton-lane-watch", daemon=True).start()

    @property
    def quarantined_bytes(self) -> int:
        lanes = list(self._lanes)
        return self._window_bytes * sum(len(lane.quarantine) + lane.is_stuck for lane in lanes)

    def submit(self, read: Read, consume: Callable[[Tensor], None]) -> Future[None]:
        """`consume` gets the bytes on a lane's thread, and never once the future has failed."""
        task = _Task(read, consume)
        self._tasks.put(task)
        return task.done

    def _has_room(self) -> bool:
        return self.quarantined_bytes + self._window_bytes <= self._config.quarantine_bytes

    def _replenish(self) -> None:
        while sum(not lane.is_stuck for lane in self._lanes) < self._config.num_lanes:
            if any(lane.is_stuck for lane in self._lanes) and not self._has_room():
                return
            lane = _Lane()
            self._lanes.append(lane)
            threading.Thread(target=self._run, args=(lane,), name="baton-lane", daemon=True).start()

    def _watch(self) -> None:
        """Mooncake's calls cannot be interrupted, so a late one is left behind with its lane."""
        while True:
            time.sleep(_WATCH_SECONDS)
            with self._lock:
                for lane in self._lanes:
                    if (task := lane.reading) and time.monotonic() > task.deadline:
                        lane.reading, lane.is_stuck = None, True
                        task.done.set_exception(TransferError(f"{task.read.endpoint} timed out"))
                self._replenish()
                if all(lane.is_stuck for lane in self._lanes):
                    self._refuse_waiting("every lane is waiting on a frozen peer")

    def _refuse_waiting(self, reason: str) -> None:
        with contextlib.suppress(queue.Empty):
            while task := self._tasks.get_nowait():
                if task.done.set_running_or_notify_cancel():
                    task.done.set_exception(TransferError(reason))

    def _run(self, lane: _Lane) -> None:
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
                torch.cuda.set_stream(torch.cuda.Stream(priority=-1))
            with torch.inference_mode():
                # The transport lives only in this call, so it is gone before its buffers are.
                self._serve(lane, MooncakeTransport(self._config, self._host))
        finally:
            with self._lock:
                self._lanes.remove(lane)
                can_read = any(each.is_ready and not each.is_stuck for each in self._lanes)
                if not (lane.is_ready or can_read):
                    self._refuse_waiting("no lane could start")

    def _serve(self, lane: _Lane, transport: MooncakeTransport) -> None:
        """Returns when this lane's transport should be renewed."""
        staging = self._allocate(transport)
        lane.is_ready = True
        while not transport.holds_dead_memory():
            try:
                task = self._tasks.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                continue
            if not task.done.set_running_or_notify_cancel():
                continue
            task.deadline = time.monotonic() + self._config.timeout_seconds
            lane.reading, failure = task, None
            try:
                transport.read(task.read.endpoint, staging.data_ptr(), task.read.pieces)
            except TransferError as error:
                failure = str(error)
            except Exception as error:
                failure = repr(error)
            with self._lock:
                lane.reading = None
                if lane.is_stuck or failure:
                    lane.quarantine.append(staging)
                if lane.is_stuck:
                    return
            if failure:
                task.done.set_exception(TransferError(failure))
                if not self._has_room():
                    return
                staging = self._allocate(transport)
                continue
            try:
                task.consume(staging[: task.read.num_bytes])
                task.done.set_result(None)
            except Exception as error:
                task.done.set_exception(error.with_traceback(None))

    def _allocate(self, transport: MooncakeTransport) -> Tensor:
        if self._device.type == "cuda" and self._config.protocol == "tcp":
            staging = torch.empty(self._window_bytes, dtype=torch.uint8, pin_memory=True)
        else:
            staging = torch.empty(self._window_bytes, dtype=torch.uint8, device=self._device)
        transport.register(staging.data_ptr(), self._window_bytes)
        return staging

"""One thread that reads from peers, and the memory that it reads into.

Bytes never land in the cache directly. A frozen peer can wake and finish a read long after it
failed, so each read goes to a staging buffer, which is quarantined until its transport has closed.
Each lane has a transport of its own: a call to a frozen peer blocks one for up to a minute.
"""

import queue
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol

import torch
from torch import Tensor

from cluster_api.config.transfer import TransferConfig
from cluster_api.errors import UserError
from kv_transfer.mooncake.transport import MooncakeTransport, TransferError
from kv_transfer.worker.reads import Read

_IDLE_SECONDS = 1.0


@dataclass
class ReadTask:
    read: Read
    consume: Callable[[Tensor], None]
    peer: str
    done: Future[None] = field(default_factory=Future)
    deadline: float = 0.0


class LaneState(Enum):
    STARTING = auto()
    IDLE = auto()
    READING = auto()
    CONSUMING = auto()
    STUCK = auto()
    """Its read has been given up, and Mooncake's call has not returned."""
    CLOSING = auto()


class LaneOwner(Protocol):
    def on_idle(self, lane: "ReadLane") -> None: ...
    def on_read(self, lane: "ReadLane", error: str) -> bool:
        """Whether the bytes may be used. If not, the task has failed and the lane must close."""

    def may_retire(self, lane: "ReadLane") -> bool:
        """False if a task is on its way."""

    def on_closed(self, lane: "ReadLane", error: str) -> None: ...


class ReadLane:
    """Owns a transport and a staging buffer while `run` runs. Its first failed read ends it.

    Only its owner changes `state` and `task`.
    """

    def __init__(
        self,
        owner: LaneOwner,
        config: TransferConfig,
        host: str,
        device: torch.device,
        window_bytes: int,
    ) -> None:
        self._owner, self._config, self._host = owner, config, host
        self._device, self._window_bytes = device, window_bytes
        self.inbox: queue.SimpleQueue[ReadTask | None] = queue.SimpleQueue()
        """None ends the lane."""
        self.state = LaneState.STARTING
        self.task: ReadTask | None = None

    @property
    def is_quarantined(self) -> bool:
        return self.task is not None and self.state in (LaneState.STUCK, LaneState.CLOSING)

    def run(self) -> None:
        error = ""
        try:
            if self._device.type == "cuda":
                torch.cuda.set_device(self._device)
                torch.cuda.set_stream(torch.cuda.Stream(priority=-1))
            with torch.inference_mode():
                self._open_and_serve()
        except Exception as failure:
            error = _describe(failure)
        self._owner.on_closed(self, error)

    def _open_and_serve(self) -> None:
        if self._device.type == "cuda" and self._config.protocol == "tcp":
            staging = torch.empty(self._window_bytes, dtype=torch.uint8, pin_memory=True)
        else:
            staging = torch.empty(self._window_bytes, dtype=torch.uint8, device=self._device)
        transport = MooncakeTransport(self._config, self._host)
        try:
            transport.register(staging.data_ptr(), self._window_bytes)
            self._owner.on_idle(self)
            self._serve(transport, staging)
        finally:
            transport.close()  # before its buffer is freed

    def _serve(self, transport: MooncakeTransport, staging: Tensor) -> None:
        while not (transport.holds_dead_memory() and self._owner.may_retire(self)):
            try:
                task = self.inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                continue
            if task is None:
                return
            error = ""
            try:
                transport.read(task.read.endpoint, staging.data_ptr(), task.read.pieces)
            except Exception as failure:
                error = _describe(failure)
            if not self._owner.on_read(self, error):
                return
            self._consume(task, staging)

    def _consume(self, task: ReadTask, staging: Tensor) -> None:
        try:
            task.consume(staging[: task.read.num_bytes])
        except Exception as error:
            self._owner.on_idle(self)
            task.done.set_exception(error.with_traceback(None))
        else:
            self._owner.on_idle(self)
            task.done.set_result(None)


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, TransferError | UserError) else repr(error)

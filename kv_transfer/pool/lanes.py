"""The threads that move windows, so that one is fetched while another is checked or copied."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import NamedTuple

import torch
from torch import Tensor

from kv_transfer.pool.packing import Window


class StagingSlot(NamedTuple):
    """One lane's share of the buffer that the helper reads and writes."""

    offset: int
    bytes: Tensor


MoveWindow = Callable[[Window, StagingSlot], int]


class WindowLanes:
    """Owns one thread for each slot. Any thread may call it; callers take turns by the window."""

    def __init__(self, slots: list[StagingSlot], device: torch.device, priority: int) -> None:
        self._depth = 2 * len(slots)
        self._tasks: queue.SimpleQueue[tuple[MoveWindow, Window, Future[int]]] = queue.SimpleQueue()
        for slot in slots:
            arguments = slot, device, priority
            threading.Thread(
                target=self._run, args=arguments, name="baton-pool", daemon=True
            ).start()

    def move(self, move_window: MoveWindow, windows: Iterable[Window]) -> int:
        """The bytes moved. However it ends, no lane is still working on one of `windows`."""
        pending: deque[Future[int]] = deque()
        moved_bytes = 0
        try:
            for window in windows:
                pending.append(Future())
                self._tasks.put((move_window, window, pending[-1]))
                if len(pending) >= self._depth:
                    moved_bytes += pending.popleft().result()
            while pending:
                moved_bytes += pending.popleft().result()
        finally:
            wait([future for future in pending if not future.cancel()])
        return moved_bytes

    def _run(self, slot: StagingSlot, device: torch.device, priority: int) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
            torch.cuda.set_stream(torch.cuda.Stream(priority=priority))
        while True:
            move_window, window, done = self._tasks.get()
            if done.set_running_or_notify_cancel():
                try:
                    with torch.inference_mode():
                        done.set_result(move_window(window, slot))
                except Exception as error:
                    done.set_exception(error)

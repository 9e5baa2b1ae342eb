"""Ranks on one machine that need the same bytes each read a share, and hand it to the others.

The reader copies a window into host memory that they all map, and calls them. So the window crosses
the network once, and no rank waits for another except at the end of a pull.
"""

import mmap
import queue
import socket
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from cluster_api.proto.snapshot_pb2 import Offer
from kv_transfer.slices import Slice
from kv_transfer.worker.links import AllGather, RankLinkError, RankLinks
from kv_transfer.worker.memory import CacheMemory
from kv_transfer.worker.shared_memory import map_together, pin

_NUM_SLOTS = 2
_MAX_RECEIVING = 2  # on a GPU, each takes a window of its memory
# Another rank begins a pull only after the steps before it, and may have other reads to do first.
_WAIT_SECONDS = 30.0


class RankExchange:
    """Owns this rank's slots of the shared memory, and its open pulls. Any thread may call it."""

    def __init__(
        self, own: Slice, members: Sequence[int], shared: Tensor, links: RankLinks
    ) -> None:
        self.members = [own.of_ranks[rank] for rank in members]
        self.rank, self._shared, self._links = own.rank, shared, links
        self._free = queue.SimpleQueue[int]()
        slot_bytes, first = len(shared) // len(members) // _NUM_SLOTS, members.index(own.rank)
        for slot in range(_NUM_SLOTS):
            self._free.put((first * _NUM_SLOTS + slot) * slot_bytes)
        self._receiving = threading.Semaphore(_MAX_RECEIVING)
        self._changed = threading.Condition()
        self._pulls: dict[int, SharedPull] = {}
        self._num_begun = 0
        links.serve("window", self._on_window)
        links.serve("failure", self._on_failure)

    @classmethod
    def join(
        cls, memory: CacheMemory, window_bytes: int, links: RankLinks, all_gather: AllGather
    ) -> "RankExchange | None":
        """Every rank must call it. None if this one can share memory with no other."""
        machines = all_gather(socket.gethostname())
        members = [rank for rank, name in enumerate(machines) if name == machines[memory.rank]]
        slot_bytes = -(-window_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        num_bytes = len(members) * _NUM_SLOTS * slot_bytes
        mapping = map_together("exchange", num_bytes, memory.rank, members, all_gather)
        if mapping is None or len(members) == 1:
            return None
        shared = torch.frombuffer(mapping, dtype=torch.uint8)
        pin(shared, memory.device, "the buffer that ranks share")
        return cls(memory.slice, members, shared, links)

    def begin(self) -> "SharedPull":
        """Every rank must begin the same pulls in the same order: they know them by number."""
        with self._changed:
            pull = self._pulls[self._num_begun] = SharedPull(self, self._num_begun)
            self._num_begun += 1
            self._changed.notify_all()
        return pull

    def send(self, number: int, ranks: Sequence[int], staged: Tensor, *about: Any) -> None:
        start = self._free.get()
        try:
            place = slice(start, start + len(staged))
            self._shared[place].copy_(staged)
            self._links.call(ranks, 2 * _WAIT_SECONDS, "window", number, place, *about)
        finally:
            self._free.put(start)

    def end(self, number: int, error: str) -> None:
        if error:
            others = [each.rank for each in self.members if each.rank != self.rank]
            with suppress(RankLinkError):
                self._links.call(others, 2 * _WAIT_SECONDS, "failure", number, error)
        with self._changed:
            del self._pulls[number]

    def _find(self, number: int) -> "SharedPull | None":
        """None if it has ended."""
        with self._changed:
            if not self._changed.wait_for(lambda: number < self._num_begun, _WAIT_SECONDS):
                raise RankLinkError("the pull has not begun")
            return self._pulls.get(number)

    def _on_window(self, number: int, place: slice, label: Hashable, content: Any) -> None:
        if (pull := self._find(number)) and pull.wait_until_open():
            with self._receiving, torch.inference_mode():
                pull.receive(label, content, self._shared[place])

    def _on_failure(self, number: int, error: str) -> None:
        if pull := self._find(number):
            pull.fail(error)


class SharedPull:
    """One rank's part in one pull. Other ranks' windows are written between `open` and `close`."""

    def __init__(self, exchange: RankExchange, number: int) -> None:
        self._exchange, self.number, self.members = exchange, number, exchange.members
        self._changed = threading.Condition()
        self._accept: Callable[[Any, Tensor], None] | None = None
        self._stop: Callable[[Offer], None] = lambda offer: None
        self._received: set[Hashable] = set()
        self._num_writing, self._error, self._is_closed = 0, "", False

    def open(self, accept: Callable[[Any, Tensor], None], stop: Callable[[Offer], None]) -> None:
        """`accept` writes a window and waits for the device. `stop` gets another rank's error."""
        with self._changed:
            self._accept, self._stop = accept, stop
            self._changed.notify_all()
            if self._error:
                stop(Offer(error=self._error))

    def send(self, ranks: Sequence[int], label: Hashable, content: Any, staged: Tensor) -> None:
        """Returns when they have written it. Raises RankLinkError."""
        if ranks:
            self._exchange.send(self.number, ranks, staged, label, content)

    def wait_for(self, labels: Iterable[Hashable]) -> None:
        """Raises RankLinkError if another rank fails, or none sends anything for too long."""
        wanted = set(labels)
        with self._changed:
            while not wanted <= self._received:
                if self._error or not self._changed.wait(_WAIT_SECONDS):
                    raise RankLinkError(self._error or "another rank did not send its share")

    def close(self, error: str) -> str:
        """Nothing is written after this. Returns the cause of `error`, which may be another's."""
        with self._changed:
            self._is_closed, cause = True, self._error
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._num_writing)
        self._exchange.end(self.number, "" if cause else error)
        return error and (cause or error)

    # For other ranks' calls.

    def wait_until_open(self) -> bool:
        """False if it is closed."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._accept or self._is_closed, _WAIT_SECONDS):
                raise RankLinkError("the pull has not begun")
            return not self._is_closed

    def receive(self, label: Hashable, content: Any, staged: Tensor) -> None:
        with self._changed:
            if self._is_closed or self._error or self._accept is None:
                return
            self._num_writing += 1
        try:
            self._accept(content, staged)
            with self._changed:
                self._received.add(label)
        finally:
            with self._changed:
                self._num_writing -= 1
                self._changed.notify_all()

    def fail(self, error: str) -> None:
        with self._changed:
            self._error = self._error or error
            self._changed.notify_all()
            self._stop(Offer(error=error))

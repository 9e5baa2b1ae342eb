"""One rank's connection to the pool.

Mooncake's client lives in a helper process, and bytes pass through shared memory. A call to a
frozen store cannot be interrupted, and its bytes may arrive long after it has failed; killing the
helper ends both. The helper's digests and spinning also stay clear of the engine's GIL.
"""

import contextlib
import ctypes
import logging
import mmap
import os
import queue
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cluster_api.config import Config
from kv_transfer.pool.objects import StoreOutcome

logger = logging.getLogger(__name__)

_START_SECONDS = 30.0
_PAUSE_SECONDS = 0.5
_MAX_PIECES = os.sysconf("SC_IOV_MAX")
# `os.pwritev` would want a Python object for each piece.
_pwritev = ctypes.CDLL(None, use_errno=True).pwritev
_pwritev.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
_pwritev.restype = ctypes.c_ssize_t


class PoolError(Exception):
    def __init__(self, outcome: StoreOutcome) -> None:
        super().__init__(outcome.value)
        self.outcome = outcome


class _Helper(NamedTuple):
    process: "subprocess.Popen[bytes]"
    idle: queue.SimpleQueue[Connection]
    """The connections that no call is using."""


class StoreClient:
    """Owns the helper process and the buffer that it shares. Any thread may call it.

    Up to `num_calls` run at once, of which `max_fetches` fetch objects. One that times out kills
    the helper and so fails the others. No byte arrives after a call has raised.
    """

    def __init__(
        self, config: Config, buffer_bytes: int, num_calls: int = 1, max_fetches: int = 1
    ) -> None:
        self._timeout_seconds, transfer = config.pool.timeout_seconds, config.transfer
        self._link = config.pool.address, config.reachable_host, transfer.protocol, transfer.devices
        self._num_calls, self._max_fetches = num_calls, max_fetches
        self._descriptor = os.memfd_create("baton-pool")
        os.ftruncate(self._descriptor, buffer_bytes)
        self.buffer = mmap.mmap(self._descriptor, buffer_bytes)
        self._helper: _Helper | None = None
        self._is_closed = threading.Event()
        threading.Thread(target=self._keep, name="baton-pool-helper", daemon=True).start()

    @property
    def is_connected(self) -> bool:
        return self._helper is not None

    def call(self, method: str, *arguments: Any) -> Any:
        """A method of `StoreObjects`. Raises PoolError, at once if the pool is down."""
        if helper := self._helper:
            connection = helper.idle.get()
            try:
                with contextlib.suppress(EOFError, OSError):
                    connection.send((method, arguments))
                    if connection.poll(self._timeout_seconds):
                        return connection.recv()
                logger.warning("the pool did not answer `%s`; doing without until it does", method)
                _end(helper.process)
            finally:
                helper.idle.put(connection)
        raise PoolError(StoreOutcome.UNAVAILABLE)

    def fill_buffer(self, offset: int, pieces: NDArray[np.int64]) -> None:
        """Copy these addresses and sizes, back to back. The kernel does it, without the GIL."""
        for first in range(0, len(pieces), _MAX_PIECES):
            batch = np.ascontiguousarray(pieces[first : first + _MAX_PIECES])
            num_bytes = int(batch[:, 1].sum())
            if _pwritev(self._descriptor, batch.ctypes.data, len(batch), offset) != num_bytes:
                raise OSError(ctypes.get_errno(), "the pool's buffer could not be filled")
            offset += num_bytes

    def close(self) -> None:
        self._is_closed.set()
        if helper := self._helper:
            _end(helper.process)

    def _keep(self) -> None:
        """On a thread that lasts: the kernel ends a helper with the thread that started it."""
        while not self._is_closed.is_set():
            ours, theirs = zip(*(Pipe() for _ in range(self._num_calls)), strict=True)
            shared = self._descriptor, *(each.fileno() for each in theirs)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kv_transfer.pool.helper", *map(str, shared)],
                pass_fds=shared,
                stdin=subprocess.DEVNULL,
                env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
            )
            helper = _Helper(process, queue.SimpleQueue())
            for our_end, their_end in zip(ours, theirs, strict=True):
                helper.idle.put(our_end)
                their_end.close()
            with contextlib.suppress(EOFError, OSError):
                ours[0].send((self._max_fetches, *self._link))
                if ours[0].poll(_START_SECONDS) and not self._is_closed.is_set():
                    ours[0].recv()
                    self._helper = helper
                    process.wait()
            self._helper = None
            _end(process)
            self._is_closed.wait(_PAUSE_SECONDS)
        os.close(self._descriptor)


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()

"""One rank's connection to the pool.

Mooncake's client lives in a helper process, and bytes pass through shared memory. A call to a
frozen store cannot be interrupted, and its bytes may arrive long after it has failed; killing the
helper ends both. The helper's digests and spinning also stay clear of the engine's GIL.
"""

import contextlib
import logging
import mmap
import os
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from typing import Any

from cluster_api.config import Config
from kv_transfer.pool.objects import StoreOutcome

logger = logging.getLogger(__name__)

_START_SECONDS = 30.0
_PAUSE_SECONDS = 0.5


class PoolError(Exception):
    def __init__(self, outcome: StoreOutcome) -> None:
        super().__init__(outcome.value)
        self.outcome = outcome


class StoreClient:
    """Owns the helper process and the buffer that it shares. Any thread may call it.

    Calls run one at a time. One that times out kills the helper, so no late byte arrives.
    """

    def __init__(self, config: Config, buffer_bytes: int) -> None:
        self._timeout_seconds, transfer = config.pool.timeout_seconds, config.transfer
        self._link = config.pool.address, config.reachable_host, transfer.protocol, transfer.devices
        self._descriptor = os.memfd_create("baton-pool")
        os.ftruncate(self._descriptor, buffer_bytes)
        self.buffer = mmap.mmap(self._descriptor, buffer_bytes)
        self._lock = threading.Lock()
        self._helper: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._is_closed = threading.Event()
        threading.Thread(target=self._keep, name="baton-pool-helper", daemon=True).start()

    @property
    def is_connected(self) -> bool:
        return self._helper is not None

    def call(self, method: str, *arguments: Any) -> Any:
        """A method of `Objects`, from any thread. Raises PoolError, at once if the pool is down."""
        with self._lock:
            if self._helper is not None:
                with contextlib.suppress(EOFError, OSError):
                    connection = self._helper[1]
                    connection.send((method, arguments))
                    if connection.poll(self._timeout_seconds):
                        return connection.recv()
                logger.warning("the pool failed to %s; doing without until it answers", method)
                self._drop_helper()
        raise PoolError(StoreOutcome.UNAVAILABLE)

    def close(self) -> None:
        with self._lock:
            self._is_closed.set()
            self._drop_helper()

    def _drop_helper(self) -> None:
        if self._helper is not None:
            (process, _), self._helper = self._helper, None
            process.kill()
            process.wait()

    def _keep(self) -> None:
        """On a thread that lasts: the kernel ends a helper with the thread that started it."""
        while not self._is_closed.is_set():
            ours, theirs = Pipe()
            shared = theirs.fileno(), self._descriptor
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "kv_transfer.pool.helper", *map(str, shared)],
                    pass_fds=shared,
                    stdin=subprocess.DEVNULL,
                    env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
                )
            with contextlib.suppress(EOFError, OSError):
                ours.send(self._link)
                if ours.poll(_START_SECONDS) and not self._is_closed.is_set():
                    ours.recv()
                    self._helper = process, ours
                    process.wait()
            with self._lock:
                self._helper = None
                process.kill()
                process.wait()
                ours.close()
            self._is_closed.wait(_PAUSE_SECONDS)
        os.close(self._descriptor)

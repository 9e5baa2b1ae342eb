"""A worker's connection to the pool's directory."""

import contextlib
import logging
import queue
import socket
import subprocess
import sys
import threading
import time
from itertools import chain

from cluster_api.config.pool import PoolConfig
from kv_transfer.pool.directory_protocol import (
    Bulletin,
    Subscription,
    Update,
    decode_update,
    encode_update,
)
from kv_transfer.pool.mooncake import is_listening, split_address
from kv_transfer.pool.names import ObjectNames

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_CONNECT_SECONDS = 2.0
# The store's directory may only have been slow, and a worker's own costs a listing.
_LOOK_AGAIN_SECONDS = 60.0


class DirectoryLink:
    """Owns the connection, and the thread that reads it and renews it. `send` never waits.

    Updates are numbered from 1, and a bulletin's `num_heard` is in the same numbers. One that is
    sent while there is no connection is dropped: the directory's next listing makes up for it.
    """

    def __init__(self, config: PoolConfig, names: ObjectNames) -> None:
        assert config.address is not None
        self._master, self._subscription = config.address, Subscription(names, config.list_seconds)
        host, port = split_address(config.address)
        self._address = host, config.directory_port or port + 2
        self._inbox: queue.SimpleQueue[tuple[Bulletin, Update]] = queue.SimpleQueue()
        self._lock, self._num_sent = threading.Lock(), 0
        self._connection: socket.socket | None = None
        self._is_closed = threading.Event()
        threading.Thread(target=self._keep, name="baton-pool-directory", daemon=True).start()

    def send(self, update: Update) -> int:
        with self._lock:
            self._num_sent += 1
            if connection := self._connection:
                line, num_bytes = encode_update(update), 0
                with contextlib.suppress(OSError):
                    num_bytes = connection.send(line, socket.MSG_DONTWAIT)
                if num_bytes < len(line):
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)
            return self._num_sent

    def receive(self) -> list[tuple[Bulletin, Update]]:
        return [self._inbox.get() for _ in range(self._inbox.qsize())]

    def close(self) -> None:
        self._is_closed.set()
        with self._lock, contextlib.suppress(OSError):
            if self._connection:
                self._connection.shutdown(socket.SHUT_RDWR)

    def _keep(self) -> None:
        """On a thread that lasts: the kernel ends a directory with the thread that started it."""
        while not self._is_closed.is_set():
            was_listening = is_listening(self._master)  # the directory listens before the master
            if not self._follow_shared() and was_listening:
                self._follow_own()
            self._inbox.put((Bulletin(is_up=False), {}))
            self._is_closed.wait(_RETRY_SECONDS)

    def _follow_shared(self) -> bool:
        try:
            connection = socket.create_connection(self._address, _CONNECT_SECONDS)
        except (OSError, OverflowError):
            return False
        # A host that vanishes closes nothing, and a quiet directory sends nothing.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
            connection.setsockopt(socket.IPPROTO_TCP, option, 5)
        return self._follow(connection)

    def _has_shared(self) -> bool:
        with (
            contextlib.suppress(OSError, OverflowError, ValueError, TypeError),
            socket.create_connection(self._address, _CONNECT_SECONDS) as connection,
            connection.makefile("rb") as lines,
        ):
            connection.sendall(self._subscription.encode())
            Bulletin.decode(lines.readline())  # not yet up, if no other worker follows it
            return True
        return False

    def _follow_own(self) -> None:
        logger.warning(
            "the store has no directory on port %d, so this worker lists it", self._address[1]
        )
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-P", "-m", "kv_transfer.pool.directory_server", self._master]
        with theirs:
            process = subprocess.Popen(
                [*command, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
            )
        self._follow(ours, is_own=True)
        process.kill()
        process.wait()

    def _follow(self, connection: socket.socket, is_own: bool = False) -> bool:
        """Until the connection ends. False if no directory answered on it."""
        has_answered = has_entries = False
        look_at = time.monotonic() + _LOOK_AGAIN_SECONDS
        with connection, connection.makefile("rb") as lines:
            with contextlib.suppress(OSError, ValueError, TypeError):
                connection.sendall(self._subscription.encode())
                first_line = lines.readline()
                connection.settimeout(None)
                with self._lock:
                    self._connection, num_earlier = connection, self._num_sent
                for line in chain([first_line], lines):
                    bulletin, update = Bulletin.decode(line), decode_update(lines.readline())
                    has_answered, has_entries = True, has_entries or bulletin.is_whole
                    self._inbox.put(
                        (bulletin._replace(num_heard=num_earlier + bulletin.num_heard), update)
                    )
                    if is_own and has_entries and not bulletin.is_up:
                        break  # the master's successor may have a directory
                    if is_own and time.monotonic() >= look_at:
                        if self._has_shared():
                            break
                        look_at = time.monotonic() + _LOOK_AGAIN_SECONDS
            with self._lock:
                self._connection = None
        return has_answered

"""Calls between the ranks of one engine, apart from the model's collectives.

A collective needs every rank at the same point, which transfers on their own threads cannot
promise. A call here involves two ranks, and ends in an answer or, in bounded time, in an error.
"""

import logging
import pickle
import queue
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any

logger = logging.getLogger(__name__)

AllGather = Callable[[Any], list[Any]]
"""Gives every rank's value, in the order of the ranks. Every rank must call it."""

_HANDSHAKE_SECONDS = 10.0


class RankLinkError(Exception):
    """Another rank failed a call, or did not answer."""


class RankLinks:
    """Owns a listener, a thread for each connection to it, and idle connections to other ranks.

    Any thread may call. Only the engine's ranks know the key that a connection must prove.
    """

    def __init__(self, host: str, all_gather: AllGather, on_new_thread: Callable[[], None]) -> None:
        """Every rank must make one. `on_new_thread` runs on each thread that will answer calls."""
        family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
        self._listener = socket.create_server((host, 0), family=family, backlog=128)
        self._key, self._on_new_thread = secrets.token_bytes(32), on_new_thread
        self._peers = all_gather((self._listener.getsockname()[:2], self._key))
        self._idle = [queue.SimpleQueue[Connection]() for _ in self._peers]
        self._handlers: dict[str, Callable[..., Any]] = {}
        threading.Thread(target=self._accept, name="baton-links", daemon=True).start()

    def serve(self, name: str, handler: Callable[..., Any]) -> None:
        self._handlers[name] = handler

    def call(self, ranks: Iterable[int], seconds: float, name: str, *arguments: Any) -> list[Any]:
        """Each rank's answer. They work at the same time, and each may be silent for `seconds`."""
        request, busy, answers = pickle.dumps((name, arguments)), {}, []
        try:
            for rank in ranks:
                busy[rank] = self._connect(rank, seconds)
                busy[rank].send_bytes(request)
            for rank in list(busy):
                is_done, answer = busy[rank].recv()
                self._idle[rank].put(busy.pop(rank))
                if not is_done:
                    raise RankLinkError(f"rank {rank} failed: {answer}")
                answers.append(answer)
        except (OSError, EOFError, AuthenticationError) as error:
            raise RankLinkError(f"rank {rank} did not answer: {error!r}") from None
        finally:
            for connection in busy.values():
                connection.close()
        return answers

    def _connect(self, rank: int, seconds: float) -> Connection:
        with suppress(queue.Empty):
            return _limited(self._idle[rank].get_nowait(), seconds)
        address, key = self._peers[rank]
        connection = _limited(_wrap(socket.create_connection(address, seconds)), seconds)
        answer_challenge(connection, key)
        deliver_challenge(connection, key)
        return connection

    def _accept(self) -> None:
        while True:
            with suppress(ConnectionError):
                connection = _wrap(self._listener.accept()[0])
                threading.Thread(
                    target=self._answer, args=(connection,), name="baton-link", daemon=True
                ).start()

    def _answer(self, connection: Connection) -> None:
        with connection, suppress(OSError, EOFError, AuthenticationError):
            deliver_challenge(_limited(connection, _HANDSHAKE_SECONDS), self._key)
            answer_challenge(connection, self._key)
            _limited(connection, 0)
            self._on_new_thread()
            while True:
                name, arguments = connection.recv()
                try:
                    answer = True, self._handlers[name](*arguments)
                except Exception as error:
                    logger.exception("another rank's call failed")
                    answer = False, repr(error)
                connection.send(answer)


def _wrap(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connected.detach())


def _limited(connection: Connection, seconds: float) -> Connection:
    """Each read or write fails after so long, or never if it is 0."""
    limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
    with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same:
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            same.setsockopt(socket.SOL_SOCKET, option, limit)
    return connection

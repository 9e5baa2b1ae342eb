"""Accepting connections, and dropping those that only hold a place."""

import asyncio
import logging
import resource
import socket
import ssl
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cluster_api.config.gateway import Limits

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 75
_MAX_HEADER_BYTES = 64 << 10
_RETRY_SECONDS = 0.1
_OWN_FILES = 256  # channels to routers, logs, and images that are being fetched


def connection_limit(limits: Limits) -> int:
    num_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(limits.connections, max(num_files - _OWN_FILES, num_files // 2))


class Connections:
    """Owns the listener and every connection from its first byte, TLS handshake included.

    Only the event loop calls it. At the limit, a new connection takes the place of the one that has
    been idle longest, or else of the oldest upload. One that is being answered is never dropped.
    """

    def __init__(self, limit: int, header_seconds: float, tls: ssl.SSLContext | None) -> None:
        self.header_seconds, self._limit, self._tls = header_seconds, limit, tls
        self._open: set[HttpConnection] = set()
        self._idle: dict[HttpConnection, asyncio.TimerHandle] = {}
        """Those that owe a request's headers, the oldest first."""
        self._uploading: dict[HttpConnection, None] = {}

    async def accept(self, listener: socket.socket, **options: Any) -> None:
        """Until it is cancelled, which closes `listener`. `options` are those of uvicorn."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        with listener:
            while True:
                try:
                    accepted, _ = await loop.sock_accept(listener)
                except OSError as error:
                    logger.warning("cannot accept a connection: %s", error)
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                if len(self._open) >= self._limit:
                    if not (places := self._idle or self._uploading):
                        accepted.close()
                        continue
                    self.drop(next(iter(places)))
                connection = HttpConnection(self, accepted, self._tls, **options)
                self._open.add(connection)
                self.expect_headers(connection, self.header_seconds)
                await asyncio.sleep(0)  # so that it owns its socket before it can be dropped

    def expect_headers(self, connection: "HttpConnection", seconds: float) -> None:
        self.stop_waiting(connection)
        if connection in self._open:
            loop = asyncio.get_running_loop()
            self._idle[connection] = loop.call_later(seconds, self.drop, connection)

    def expect_body(self, connection: "HttpConnection") -> None:
        self.stop_waiting(connection)
        self._uploading[connection] = None

    def stop_waiting(self, connection: "HttpConnection") -> None:
        self._uploading.pop(connection, None)
        if timer := self._idle.pop(connection, None):
            timer.cancel()

    def forget(self, connection: "HttpConnection") -> None:
        self.stop_waiting(connection)
        self._open.discard(connection)

    def drop(self, connection: "HttpConnection") -> None:
        self.forget(connection)
        connection.abort()

    def drop_all(self) -> None:
        for connection in list(self._open):
            self.drop(connection)


class HttpConnection(HttpToolsProtocol):
    """uvicorn's protocol, which also tells `Connections` what the client owes."""

    def __init__(
        self,
        owner: Connections,
        accepted: socket.socket,
        tls: ssl.SSLContext | None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._owner = owner
        self._num_header_bytes: int | None = None
        """None unless headers are arriving."""
        self._opening = asyncio.create_task(self._open(accepted, tls))

    async def _open(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self.loop.connect_accepted_socket(lambda: self, accepted, ssl=tls)
        except OSError:  # a failed handshake is one
            self._owner.forget(self)

    def abort(self) -> None:
        self._opening.cancel()
        if self.transport:
            self.transport.abort()

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._num_header_bytes is not None:
            self._num_header_bytes += len(data)
            if self._num_header_bytes > _MAX_HEADER_BYTES:
                self._owner.drop(self)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._num_header_bytes = 0
        if self.cycle is not None and not self._is_answering:
            self._owner.expect_headers(self, self._owner.header_seconds)

    def on_headers_complete(self) -> None:
        self._num_header_bytes = None
        self._owner.expect_body(self)
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        if self._is_answering:
            self._owner.stop_waiting(self)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self._is_answering:
            self._owner.expect_headers(self, KEEP_ALIVE_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.forget(self)
        super().connection_lost(exc)

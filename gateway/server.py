"""One gateway process, from its first connection to its last."""

import asyncio
import logging
import os
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial
from types import FrameType

import uvicorn

from cluster_api.config import Config
from cluster_api.errors import UserError
from cluster_api.heap import collect_seldom
from cluster_api.reload import ConfigReloader
from gateway.app import build_app
from gateway.auth import reload_keys
from gateway.connections import KEEP_ALIVE_SECONDS, Connections, connection_limit
from gateway.frontend import ApiPath, Frontend
from gateway.grpc_text import Drain, serving_text
from gateway.observe import ObserveMiddleware
from gateway.relay import Relay
from gateway.streams import TokenStreams

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_LAST_EVENT_SECONDS = 0.7
_BACKLOG = 4096


class _HttpServer(uvicorn.Server):
    """uvicorn's server, with Baton's way of accepting connections and of stopping.

    On a signal it closes its port, and lets running requests finish. Those that are left after
    `drain_seconds`, or after a SIGINT, end with their protocol's error.
    """

    def __init__(
        self,
        settings: uvicorn.Config,
        connections: Connections,
        relay: Relay,
        drain_seconds: float,
        drain_text: Drain,
    ) -> None:
        super().__init__(settings)
        self._connections, self._relay, self._drain_seconds = connections, relay, drain_seconds
        self._drain_text = drain_text

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self._drain_seconds = 0
        if not self.should_exit:  # or uvicorn would cut every connection
            super().handle_exit(sig, frame)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        await super().startup([])
        options = {"config": self.config, "server_state": self.server_state, "app_state": {}}
        self._accepting = asyncio.create_task(self._connections.accept(sockets[0], **options))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        started, closing = time.monotonic(), asyncio.gather(super().shutdown(), self._drain_text())
        if self._drain_seconds and (num_open := len(self.server_state.tasks)):
            logger.info("stopping: %d requests have %g s to end", num_open, self._drain_seconds)
        while not closing.done() and time.monotonic() < started + self._drain_seconds:
            await asyncio.wait([closing], timeout=_POLL_SECONDS)
        self._relay.end_requests("this gateway is stopping: send the request again")
        await asyncio.wait([closing], timeout=_LAST_EVENT_SECONDS)
        self._connections.drop_all()
        await asyncio.wait([closing], timeout=2 * _POLL_SECONDS)


async def serve(
    reloader: ConfigReloader,
    build_frontend: Callable[[TokenStreams], Awaitable[Frontend]],
    on_ready: Callable[[], object] = lambda: None,
) -> None:
    config = reloader.config
    streams, tls = TokenStreams(config), config.security.tls
    app = build_app(config, await build_frontend(streams), streams.relay)
    reloader.subscribe(partial(reload_keys, app))
    reloading = asyncio.create_task(reloader.follow())
    observed = ObserveMiddleware(app, routes={path.value for path in ApiPath})
    settings = uvicorn.Config(
        observed,
        log_config=None,
        access_log=False,
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        ssl_certfile=tls.cert_file if tls.http else None,
        ssl_keyfile=tls.key_file if tls.http else None,
    )
    settings.load()
    if (limit := connection_limit(config.gateway.limits)) < config.gateway.limits.connections:
        logger.warning("the hard limit on open files leaves room for %d connections", limit)
    connections = Connections(limit, config.gateway.header_seconds, settings.ssl)
    collect_seldom()
    listener = _listen(config)
    async with serving_text(config, observed, app.state.access) as drain_text:
        drain_seconds = config.gateway.drain_seconds
        server = _HttpServer(settings, connections, streams.relay, drain_seconds, drain_text)
        # After its drain uvicorn raises the signal again, and Kubernetes calls 143 an error.
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        on_ready()
        await server.serve([listener])
    reloading.cancel()


def _listen(config: Config) -> socket.socket:
    try:
        listener = socket.create_server(
            (config.host, config.port),
            family=socket.AF_INET6 if ":" in config.host else socket.AF_INET,
            backlog=_BACKLOG,
            reuse_port=config.gateway.processes > 1,
        )
    except OSError as error:
        raise UserError(f"cannot listen on {config.host} port {config.port}: {error}") from None
    # Closing a connection waits for its buffer to drain; this ends one whose reader never returns.
    stall_ms = int(2000 * config.gateway.stall_seconds)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stall_ms)
    return listener

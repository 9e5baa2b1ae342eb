"""One gateway process, from its first connection to its last."""

import asyncio
import gc
import signal
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from types import FrameType

import uvicorn

from cluster_api.config import Config
from cluster_api.errors import UserError
from cluster_api.reload import ConfigReloader
from gateway.app import build_app
from gateway.auth import reload_keys
from gateway.frontend import ApiPath, Frontend
from gateway.grpc_text import serving_text
from gateway.observe import ObserveMiddleware
from gateway.streams import TokenStreams


class _HttpServer(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:
            self.config.timeout_graceful_shutdown = 1
        super().handle_exit(sig, frame)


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
        timeout_keep_alive=75,
        timeout_graceful_shutdown=config.gateway.drain_seconds,
        ssl_certfile=tls.cert_file if tls.http else None,
        ssl_keyfile=tls.key_file if tls.http else None,
    )
    gc.freeze()  # or each full collection would walk all of vLLM
    gc.set_threshold(20_000)  # a long conversation is thousands of objects, and none is a cycle
    listener = _listen(config)
    async with serving_text(config, observed):
        on_ready()
        await _HttpServer(settings).serve([listener])
    reloading.cancel()


def _listen(config: Config) -> socket.socket:
    try:
        listener = socket.create_server(
            (config.host, config.port),
            family=socket.AF_INET6 if ":" in config.host else socket.AF_INET,
            reuse_port=config.gateway.processes > 1,
        )
    except OSError as error:
        raise UserError(f"cannot listen on {config.host} port {config.port}: {error}") from None
    # Closing a connection waits for its buffer to drain; this ends one whose reader never returns.
    stall_ms = int(2000 * config.gateway.stall_seconds)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stall_ms)
    return listener

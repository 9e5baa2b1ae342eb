"""The gateway's processes. They are forked after vLLM's import, and so share its memory."""

import asyncio
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import prometheus_client.values
import uvloop

from cluster_api.channels import check_certificate
from cluster_api.errors import UserError
from cluster_api.fork_server import ForkServer
from cluster_api.reload import POLL_SECONDS, ConfigReloader

logger = logging.getLogger(__name__)

_FORK = multiprocessing.get_context("fork")


def serve_gateway(reloader: ConfigReloader, flags: Sequence[str]) -> None:
    config = reloader.config
    if config.security.tls.http:
        check_certificate(config.security.tls)
    if config.gateway.processes == 1:
        serve = _load_server(reloader, flags)
        uvloop.run(serve(ForkServer(config.worker.grammar_seconds)))
        return
    with tempfile.TemporaryDirectory(prefix="baton-metrics-") as folder:
        # Before any metric exists, so that each process's /metrics counts for all of them.
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = folder
        prometheus_client.values.ValueClass = prometheus_client.values.get_value_class()  # type: ignore[no-untyped-call]
        _keep_processes(reloader, flags)


def _load_server(
    reloader: ConfigReloader, flags: Sequence[str]
) -> Callable[..., Coroutine[Any, Any, None]]:
    """Imports vLLM and creates the metrics. The result serves, given a fork server."""
    from gateway.server import serve
    from gateway.vllm_adapter.flags import parse_flags
    from gateway.vllm_adapter.frontend import build_frontend

    config = reloader.config
    args = parse_flags(config, flags)

    async def serve_with(forks: ForkServer, *on_ready: Callable[[], object]) -> None:
        await serve(reloader, partial(build_frontend, config.gateway, args, forks), *on_ready)

    return serve_with


def _keep_processes(reloader: ConfigReloader, flags: Sequence[str]) -> None:
    """This process reloads too, so that a replacement is forked with the keys in force."""
    config, serve, children = reloader.config, _load_server(reloader, flags), dict[Any, Any]()

    def pass_on_reload(new: object) -> None:
        for process, _ in children.values():
            if process.is_alive():
                os.kill(process.pid, signal.SIGHUP)

    async def serve_as_child(forks: ForkServer, ready: Any) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        children.clear()
        reloader.hangups.detach()
        parent, loop = multiprocessing.parent_process(), asyncio.get_running_loop()
        assert parent is not None
        loop.add_reader(parent.sentinel, os._exit, 1)  # the parent was killed
        await serve(forks, ready.set)

    def run_child(ready: Any) -> None:
        uvloop.run(serve_as_child(ForkServer(config.worker.grammar_seconds), ready))

    def start() -> None:
        ready = _FORK.Event()
        process = _FORK.Process(target=run_child, args=[ready])
        process.start()
        children[process.sentinel] = process, ready

    reloader.subscribe(pass_on_reload)
    stop_signal = signal.SIGTERM
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        while True:
            while len(children) < config.gateway.processes:
                start()
            reloader.poll(time.monotonic())
            for sentinel in wait(list(children), POLL_SECONDS):
                process, ready = children.pop(sentinel)
                process.join()
                if not ready.is_set():
                    raise UserError("a gateway process could not start: its error is above")
                logger.warning("a gateway process exited with %s: restarting", process.exitcode)
    except KeyboardInterrupt:
        stop_signal = signal.SIGINT
    finally:
        for process, _ in children.values():
            if process.is_alive():
                os.kill(process.pid, stop_signal)
        for process, _ in children.values():
            process.join()

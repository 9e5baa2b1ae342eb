"""`baton up`: a whole cluster, in the foreground."""

import json
import os
import shlex
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Protocol

import typer

from baton.client import GatewayClient
from baton.commands import options
from baton.launch import forking, preflight
from baton.launch.local import LocalLauncher, keep_users_config
from baton.launch.process import ChildProcess
from baton.launch.reload import reload_children
from baton.models import ModelFiles, configured_model
from cluster_api.access import check_exposure, with_cluster_secret
from cluster_api.channels import join_address
from cluster_api.config import Config
from cluster_api.errors import UserError
from cluster_api.ray_node import RAY_ENVIRONMENT
from cluster_api.reload import ConfigReloader

_TICK_SECONDS = 0.2
_PROGRESS_SECONDS = 10


class Launcher(Protocol):
    config: Config
    """With what the launcher added, such as a secret."""
    num_engines: int
    children: list[ChildProcess]

    def start(self) -> list[str]:
        """Returns the names of what it started."""

    def watch_start(self) -> Iterator[str]:
        """Call it until the cluster is ready. Yields news; raises UserError if a part exits."""

    def repair(self, client: GatewayClient) -> Iterator[str]:
        """Call it from then on. Yields news."""

    def stop(self) -> None: ...


def register(app: typer.Typer) -> None:
    app.command()(up)


def up(
    flags: options.VllmFlags = None,
    model: options.Model = None,
    prefill: Annotated[int | None, typer.Option(help="Prefill workers; 0 is colocated.")] = None,
    decode: Annotated[int | None, typer.Option(help="Decode workers.")] = None,
    host: options.Host = None,
    port: Annotated[int | None, typer.Option(help="HTTP; gRPC takes the next port.")] = None,
    log_dir: Annotated[Path | None, typer.Option(help="For each process's log.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Place workers on this Ray cluster.")
    ] = None,
    file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Start a cluster on this machine or on Ray, and restart what dies, until Ctrl-C."""
    given = {"model": model, "prefill.count": prefill, "decode.count": decode, "ray.address": ray}
    source = options.config_source(file, settings, {"host": host, "port": port, **given})
    reloader = ConfigReloader(source, "router", _for_children, lambda _, text: _say(text))
    config = reloader.config
    check_exposure(config, "router")
    for taken in (config.port, config.router_port):
        preflight.check_port(config.host, taken)
    is_local = config.ray.address is None
    if is_local or (config.pool.enabled and config.pool.address is None):
        preflight.check_rdma(config)
        preflight.check_mooncake()
    _say(f"Preparing {config.model}")
    files = configured_model(config, with_weights=is_local)
    if is_local:
        preflight.check_memory(config, files)

    launcher_class = LocalLauncher if is_local else _ray_launcher()
    folder = _make_folder(log_dir)
    keep_users_config(source.file, folder)
    launcher: Launcher = launcher_class(config, flags or [], folder)
    if is_local:
        forking.preload()
    stopping = threading.Event()
    reloader.subscribe(partial(reload_children, launcher.children, folder))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    try:
        _say(f"Starting {', '.join(launcher.start())}; logs are in {folder}")
        scheme = "https" if config.security.tls.http else "http"
        url = f"{scheme}://{join_address(config.reachable_host, config.port)}"
        client = GatewayClient.of_launcher(launcher.config, url)
        ticks = _ticks(reloader, stopping)
        if _await_ready(launcher, client, ticks):
            _say(_greeting(config, files, url))
        for _ in ticks:
            for news in launcher.repair(client):
                _say(news)
    finally:
        launcher.stop()


def _for_children(config: Config) -> Config:
    """They get their keys from this process, and may run where its folder of keys is not."""
    security = config.security.model_copy(update={"keys_path": None})
    return with_cluster_secret(config.model_copy(update={"security": security}))


def _ticks(reloader: ConfigReloader, stopping: threading.Event) -> Iterator[None]:
    while not stopping.wait(_TICK_SECONDS):
        reloader.poll(time.monotonic())
        if not stopping.is_set():
            yield


def _ray_launcher() -> Callable[[Config, list[str], Path], Launcher]:
    if find_spec("ray") is None:
        raise UserError("--ray needs baton-serve's ray extra")
    os.environ.update(RAY_ENVIRONMENT)
    from baton.launch.on_ray.launcher import RayLauncher

    return RayLauncher


def _make_folder(log_dir: Path | None) -> Path:
    try:
        folder = log_dir or Path(tempfile.mkdtemp(prefix="baton-"))
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"cannot write logs to {log_dir or 'a new folder'}: {error.strerror}"
        ) from None
    return folder.resolve()


def _await_ready(launcher: Launcher, client: GatewayClient, ticks: Iterator[None]) -> bool:
    started = said_at = time.monotonic()
    wanted = launcher.num_engines
    for _ in ticks:
        for news in launcher.watch_start():
            _say(news)
        try:
            workers = client.cluster()["workers"]
            client.send("GET", "/ready")
        except UserError:
            workers = []
        num_ready, now = sum(worker["state"] == "ready" for worker in workers), time.monotonic()
        if num_ready >= wanted:
            _say(f"Ready after {now - started:.0f} s")
            return True
        if now - said_at > _PROGRESS_SECONDS:
            _say(f"Loading: {num_ready} of {wanted} workers serving after {now - started:.0f} s")
            said_at = now
    return False


def _greeting(config: Config, files: ModelFiles, url: str) -> str:
    body = {
        "model": config.model_name,
        "messages": [{"role": "user", "content": "Hello"}],
        "max_tokens": 32,
        **({"chat_template_kwargs": {"thinking": False}} if files.is_k3 else {}),
    }
    # A prompt this short would otherwise stay on its decode worker.
    route = "-H 'x-baton-route: disaggregated' " if config.prefill.count else ""
    key = '-H "x-api-key: $BATON_API_KEY" ' if config.security.all_tenants else ""
    note = f"\n{config.model} is untrained: it answers with random text." if files.is_seeded else ""
    return (
        f"\nServing {config.model_name} at {url}/v1 (gRPC on port {config.router_port})\n"
        f"Dashboard: {url}/dashboard\n\n"
        f"  curl {url}/v1/chat/completions -H 'content-type: application/json' "
        f"{key}{route}"
        f"-d {shlex.quote(json.dumps(body))}\n{note}\n"
        f"Press Ctrl-C to stop. `kill -HUP {os.getpid()}` reloads keys and admission settings."
    )


def _say(text: str) -> None:
    print(text, flush=True)

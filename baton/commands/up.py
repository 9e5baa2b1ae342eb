"""`baton up`: a whole cluster on this machine, in the foreground."""

import json
import shlex
import signal
import tempfile
import threading
import time
from pathlib import Path
from typing import Annotated

import typer

from baton import options, preflight
from baton.client import GatewayClient
from baton.local import plan_children
from baton.models import ModelFiles, find_model
from baton.supervisor import Child, stop_all
from cluster_api.access import check_exposure, with_cluster_secret
from cluster_api.channels import join_address
from cluster_api.config import Config
from cluster_api.errors import UserError

_TICK_SECONDS = 0.2
_PROGRESS_SECONDS = 10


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
    file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Start a cluster on this machine, and restart what dies, until Ctrl-C."""
    given = {"model": model, "prefill.count": prefill, "decode.count": decode}
    config = options.read_config(file, settings, {"host": host, "port": port, **given})
    config = with_cluster_secret(config)
    check_exposure(config, "router")
    for taken in (config.port, config.router_port):
        preflight.check_port(config.host, taken)
    preflight.check_rdma(config)
    preflight.check_mooncake()
    _say(f"Preparing {config.model}")
    files = find_model(config.model)
    preflight.check_memory(config, files)

    folder = log_dir or Path(tempfile.mkdtemp(prefix="baton-"))
    folder.mkdir(parents=True, exist_ok=True)
    children = plan_children(config, flags or [], folder)
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())
    try:
        _say(f"Starting {', '.join(child.name for child in children)}; logs are in {folder}")
        for child in children:
            child.start()
        scheme = "https" if config.security.tls.http else "http"
        url = f"{scheme}://{join_address(config.reachable_host, config.port)}"
        if _await_ready(config, GatewayClient.of_launcher(config, url), children, stopping):
            _say(_greeting(config, files, url))
        while not stopping.wait(_TICK_SECONDS):
            for child in children:
                if reason := child.restart_if_due():
                    _say(f"Restarting after an exit: {reason}")
    finally:
        stop_all(children)


def _await_ready(
    config: Config, client: GatewayClient, children: list[Child], stopping: threading.Event
) -> bool:
    started = said_at = time.monotonic()
    wanted = config.prefill.count + config.decode.count
    while not stopping.wait(_TICK_SECONDS):
        for child in children:
            if child.has_exited:
                raise UserError(child.explain_exit())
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
    note = f"\n{config.model} is untrained: it answers with random text." if files.is_seeded else ""
    return (
        f"\nServing {config.model_name} at {url}/v1 (gRPC on port {config.router_port})\n\n"
        f"  curl {url}/v1/chat/completions -H 'content-type: application/json' "
        f"-d {shlex.quote(json.dumps(body))}\n{note}\nPress Ctrl-C to stop."
    )


def _say(text: str) -> None:
    print(text, flush=True)

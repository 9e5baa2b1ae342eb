"""`baton status`."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from baton.client import GatewayClient
from baton.commands import options
from baton.commands.status_view import activity_view, cluster_view
from cluster_api.errors import UserError
from cluster_api.logs import printable

_NUM_PIPED_REQUESTS = 10


def register(app: typer.Typer) -> None:
    app.command()(status)


def status(
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ApiKey = None,
    admin_key: Annotated[
        str | None, typer.Option(envvar="BATON_ADMIN_KEY", help="With it, --watch shows requests.")
    ] = None,
    ca_file: options.CaFile = None,
    server_name: options.ServerName = None,
    as_json: options.AsJson = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Follow latency, reuse and requests until Ctrl-C.")
    ] = False,
    interval: Annotated[
        float, typer.Option(min=0.1, max=3600, help="Seconds between updates of --watch.")
    ] = 1.0,
) -> None:
    """Show a running cluster's workers, gateways, routers and stores. Fails if it cannot decode."""
    key = (admin_key or api_key) if watch else (api_key or admin_key)
    client = GatewayClient(url, key, 10, ca_file, server_name)
    cluster = client.cluster()
    if watch:
        with suppress(KeyboardInterrupt):
            _show(_follow(client, interval), as_json)
        return
    if as_json:
        print(json.dumps(cluster))
    else:
        console = Console()
        console.print(cluster_view(cluster, console.width))
    if not any(w["role"] == "decode" and w["state"] == "ready" for w in cluster["workers"]):
        raise typer.Exit(1)


def _follow(client: GatewayClient, seconds: float) -> Iterator[dict[str, Any]]:
    """Outlasts a restart of the cluster. A tenant's key still gets the cluster's parts."""
    while True:
        try:
            frame = client.activity()
        except UserError as error:
            frame = {"error": str(error)}
            with suppress(UserError):
                frame |= client.cluster()
        yield frame
        time.sleep(seconds)


def _show(frames: Iterator[dict[str, Any]], as_json: bool) -> None:
    console = Console()
    if as_json:
        for frame in frames:
            print(json.dumps(frame), flush=True)
    elif console.is_terminal:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for frame in frames:
                live.update(_render(frame, console.width, console.height), refresh=True)
    else:
        for frame in frames:
            console.print(_render(frame, console.width, _NUM_PIPED_REQUESTS), "")


def _render(frame: dict[str, Any], width: int, num_requests: int) -> RenderableType:
    if "error" in frame:
        problem = Text(printable(frame["error"]), "red")
        return Group(problem, cluster_view(frame, width)) if "workers" in frame else problem
    return activity_view({**frame, "requests": frame["requests"][:num_requests]}, width)

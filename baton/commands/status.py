"""`baton status`."""

import json
from typing import Any

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from baton import options
from baton.client import GatewayClient


def register(app: typer.Typer) -> None:
    app.command()(status)


def status(
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ApiKey = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a running cluster's workers. Fails unless one can decode."""
    cluster = GatewayClient(url, api_key, timeout_seconds=10).cluster()
    if as_json:
        print(json.dumps(cluster))
    else:
        Console().print(workers_table(cluster["workers"]))
    if not any(w["role"] == "decode" and w["state"] == "ready" for w in cluster["workers"]):
        raise typer.Exit(1)


def workers_table(workers: list[dict[str, Any]]) -> Table:
    table = Table("worker", "role", "state", "running", "used", "parked", "leased", box=None)
    table.columns[0].no_wrap = True
    for worker in workers:
        sizes = [decimal(worker[f"{use}_bytes"]) for use in ("used", "parked", "leased")]
        state = " ".join(filter(None, [worker["state"], worker["detail"]]))
        table.add_row(
            *map(Text, [worker["id"], worker["role"], state, str(worker["running"]), *sizes])
        )
    return table

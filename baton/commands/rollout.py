"""`baton rollout`."""

import json
import math
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.client import GatewayClient
from baton.commands import options
from baton.commands.drain import AdminKey
from cluster_api.errors import UserError

_PATH = "/v1/cluster/rollout"


def register(app: typer.Typer) -> None:
    app.command()(rollout)


def rollout(
    shares: Annotated[
        list[str] | None,
        typer.Argument(metavar="[VERSION=PERCENT]...", help="Other versions divide the rest."),
    ] = None,
    rollback: Annotated[
        bool, typer.Option("--rollback", help="Go back to the version before the rollout.")
    ] = False,
    by_workers: Annotated[
        bool, typer.Option("--by-workers", help="Let shares follow the ready decode workers.")
    ] = False,
    move_sessions: Annotated[
        bool, typer.Option("--move-sessions", help="Live sessions leave versions with no share.")
    ] = False,
    url: options.Url = options.DEFAULT_URL,
    admin_key: AdminKey = None,
    ca_file: options.CaFile = None,
    server_name: options.ServerName = None,
    as_json: options.AsJson = False,
) -> None:
    """Show each version of the weights, or set its share of new sessions."""
    num_changes = bool(shares) + rollback + by_workers
    if num_changes > 1 or (move_sessions and not num_changes):
        raise UserError("give one of VERSION=PERCENT, --rollback and --by-workers")
    body = {
        "percents": _read_shares(shares or []),
        "rollback": rollback,
        "by_workers": by_workers,
        "moves_sessions": move_sessions,
    }
    client = GatewayClient(url, admin_key, 10, ca_file, server_name)
    answer = client.send("POST", _PATH, json=body) if num_changes else client.send("GET", _PATH)
    if as_json:
        print(json.dumps(answer.json()))
    else:
        Console().print(_table(answer.json()))


def _read_shares(arguments: list[str]) -> dict[str, float]:
    percents: dict[str, float] = {}
    for argument in arguments:
        version, _, text = argument.rpartition("=")
        try:
            percent = float(text.removesuffix("%"))
        except ValueError:
            percent = math.nan
        if not version or not 0 <= percent <= 100:
            raise UserError(f"a share is VERSION=PERCENT, from 0 to 100; not {argument!r}")
        if version in percents:
            raise UserError(f"{version!r} is named twice")
        percents[version] = percent
    return percents


def _table(rollout: dict[str, Any]) -> Table:
    caption = "Times are p50/p95 in ms, over one router's last 1,000 requests for each version."
    caption += " Shares follow the decode workers." * rollout["by_workers"]
    caption += " Sessions leave versions that have no share." * rollout["moves_sessions"]
    table = Table(box=None, caption=caption, caption_justify="left", padding=(0, 1, 0, 0))
    table.add_column("weights", overflow="fold")
    for name in ("share", "workers", "requests", "failed", "refused", "first token", "token gap"):
        table.add_column(name, justify="right")
    for each in rollout["versions"]:
        table.add_row(
            Text(each["weights"]),
            f"{each['percent']:.4g}%",
            f"{each['prefill_workers']}P {each['decode_workers']}D",
            *(str(each[name]) for name in ("requests", "failed", "refused")),
            *(_milliseconds(each[name]) for name in ("first_token", "inter_token")),
        )
    return table


def _milliseconds(times: dict[str, float]) -> str:
    return f"{1000 * times['p50']:.0f}/{1000 * times['p95']:.0f}" if times else "-"

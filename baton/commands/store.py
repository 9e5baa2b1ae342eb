"""`baton store`: the pool's master and memory."""

import re
from typing import Annotated

import typer

from baton.commands import options
from baton.launch.preflight import check_port, check_rdma
from cluster_api.errors import UserError
from cluster_api.telemetry import start_logging


def register(app: typer.Typer) -> None:
    app.command()(store)


def store(
    host: options.Host = None,
    port: Annotated[int | None, typer.Option(help="The master's, and the next two.")] = None,
    memory: Annotated[str | None, typer.Option(help="To lend, such as 64GiB, or 0.")] = None,
    join: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Start no master: lend to this one.")
    ] = None,
    file: options.ConfigFile = None,
    settings: options.Settings = None,
) -> None:
    """Run the pool: a Mooncake Store master, and memory for its entries."""
    given = {"host": host, "pool.port": port, "pool.memory_bytes": memory}
    config = options.read_config(file, settings, given)
    start_logging(config, "store")
    check_rdma(config)
    if join is None:
        for taken in (config.pool.port, config.pool.port + 1):
            check_port(config.host, taken)
    elif not re.fullmatch(r"\S+:\d{1,5}", join):
        raise UserError(f"--join takes HOST:PORT, not {join!r}")
    elif not config.pool.memory_bytes:
        raise UserError("--join needs memory to lend")
    from kv_transfer.pool.server import run_store

    run_store(config, join)

"""`baton checkpoint`."""

from typing import Annotated

import typer

from cluster_api.errors import UserError
from k3_cpu.checkpoints.store import CHECKPOINT_NAMES, ensure_checkpoint

_NAMES = ", ".join(CHECKPOINT_NAMES)


def register(app: typer.Typer) -> None:
    app.command()(checkpoint)


def checkpoint(name: Annotated[str, typer.Argument(help=f"One of {_NAMES}.")]) -> None:
    """Make a seeded checkpoint if it is missing, and print its folder."""
    if name not in CHECKPOINT_NAMES:
        raise UserError(f"{name!r} is not one of {_NAMES}")
    print(ensure_checkpoint(name))

"""The `baton` command. Subcommands import vLLM and torch only when they run."""

import sys
from importlib import import_module
from pkgutil import iter_modules

import typer

from baton import commands
from cluster_api.errors import UserError

ERROR_PREFIX = "baton: error: "


def build_app() -> typer.Typer:
    """A module in `baton.commands` that has subcommands adds them with `register(app)`."""
    app = typer.Typer(
        help="Serve Kimi K3 on separate prefill and decode pools.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for module in iter_modules(commands.__path__):
        if register := getattr(
            import_module(f"{commands.__name__}.{module.name}"), "register", None
        ):
            register(app)
    return app


def main() -> None:
    try:
        build_app()(prog_name="baton")
    except UserError as error:
        print(ERROR_PREFIX + " ".join(str(error).split()), file=sys.stderr)
        sys.exit(1)

"""The `baton` command. Subcommands import vLLM and torch only when they run."""

import sys
from importlib import import_module
from importlib.metadata import version
from pkgutil import iter_modules
from typing import Annotated

import typer
from typer.models import CommandInfo

from baton import commands
from cluster_api.errors import UserError
from cluster_api.file_limit import raise_file_limit

ERROR_PREFIX = "baton: error: "
_GROUPS = {
    "Start here": "up demo doctor",
    "Operate a cluster": "status verify rollout drain purge",
    "Run one component": "gateway router prefill decode store",
    "Measure and plan": "bench simulate plan checkpoint",
}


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
    app.callback()(_common_options)
    order = [(name, group) for group, names in _GROUPS.items() for name in names.split()]
    commands_by_name = {_name_of(command): command for command in app.registered_commands}
    for name, group in reversed(order):
        command = commands_by_name[name]
        command.rich_help_panel = group
        app.registered_commands.remove(command)
        app.registered_commands.insert(0, command)
    return app


def _name_of(command: CommandInfo) -> str:
    return command.name or getattr(command.callback, "__name__", "")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"baton {version('baton-serve')}")
        raise typer.Exit


def _common_options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    raise_file_limit()
    try:
        build_app()(prog_name="baton")
    except UserError as error:
        print(ERROR_PREFIX + " ".join(str(error).split()), file=sys.stderr)
        sys.exit(1)

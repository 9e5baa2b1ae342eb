"""Options that several subcommands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from cluster_api.config import Config
from cluster_api.config.load import ConfigSource
from cluster_api.errors import UserError

ConfigFile = Annotated[Path | None, typer.Option("--config", help="A YAML, TOML or JSON file.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting, such as transfer.lanes=4."),
]
Model = Annotated[str | None, typer.Option(help="A seeded checkpoint, a folder or a hub name.")]
Host = Annotated[str | None, typer.Option(help="The address to listen on.")]
Port = Annotated[int | None, typer.Option(help="The port to listen on.")]
VllmFlags = Annotated[
    list[str] | None, typer.Argument(metavar="[-- VLLM_FLAGS]", help="Passed to vLLM unchanged.")
]
Url = Annotated[str, typer.Option(envvar="BATON_URL", help="The cluster's gateway.")]
ApiKey = Annotated[
    str | None, typer.Option(envvar="BATON_API_KEY", help="If the gateway wants one.")
]
CaFile = Annotated[
    Path | None,
    typer.Option(envvar="BATON_CA_FILE", help="Who signed the gateway's certificate, in PEM."),
]
ServerName = Annotated[
    str | None,
    typer.Option(envvar="BATON_SERVER_NAME", help="The name in it, if not the URL's."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]

DEFAULT_URL = "http://127.0.0.1:8000"


def read_config(path: Path | None, settings: list[str] | None, flags: dict[str, Any]) -> Config:
    return config_source(path, settings, flags).load()


def config_source(
    path: Path | None, settings: list[str] | None, flags: dict[str, Any]
) -> ConfigSource:
    overrides: dict[str, Any] = {}
    for setting in settings or ():
        key, separator, value = setting.partition("=")
        if not separator:
            raise UserError(f"--set takes KEY=VALUE, not {setting!r}")
        overrides[key.strip()] = value
    return ConfigSource(path, overrides | {k: v for k, v in flags.items() if v is not None})

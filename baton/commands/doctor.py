"""`baton doctor`."""

import json
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, requires, version
from typing import Annotated

import typer
from rich.console import Console

from baton.client import GatewayClient
from baton.commands import options
from baton.commands.drain import AdminKey
from baton.commands.fabric_view import fabric_table
from baton.launch import preflight
from baton.launch.rdma_checks import RDMA_CHECKS
from baton.models import configured_model
from cluster_api.config import Config
from cluster_api.errors import UserError
from k3_cpu.plugin import count_amd_gpus, count_gpus

_FABRIC_SECONDS = 3600


def register(app: typer.Typer) -> None:
    app.command()(doctor)


def doctor(
    model: options.Model = None,
    port: options.Port = None,
    file: options.ConfigFile = None,
    settings: options.Settings = None,
    as_json: options.AsJson = False,
    fabric: Annotated[
        bool, typer.Option("--fabric", help="Instead, test a running cluster's transfers.")
    ] = False,
    worker: Annotated[str, typer.Option(help="With --fabric: only this worker's pairs.")] = "",
    url: options.Url = options.DEFAULT_URL,
    admin_key: AdminKey = None,
    ca_file: options.CaFile = None,
    server_name: options.ServerName = None,
) -> None:
    """Check that Baton can run on this machine, or that a cluster's workers reach each other."""
    if fabric:
        client = GatewayClient(url, admin_key, _FABRIC_SECONDS, ca_file, server_name)
        raise typer.Exit(0 if _check_fabric(client, worker, as_json) else 1)
    if worker:
        raise UserError("--worker needs --fabric")
    config = options.read_config(file, settings, {"model": model, "port": port})
    checks: dict[str, Callable[[Config], str]] = {
        "vllm": _vllm,
        "mooncake": _mooncake,
        **(RDMA_CHECKS if config.transfer.protocol == "rdma" else {}),
        "device": _device,
        "model": _model,
        "ports": _ports,
    }
    results = []
    for name, check in checks.items():
        try:
            results.append({"name": name, "ok": True, "detail": check(config)})
        except UserError as error:
            results.append({"name": name, "ok": False, "detail": str(error)})
    is_well = all(result["ok"] for result in results)
    if as_json:
        print(json.dumps({"ok": is_well, "checks": results}))
    else:
        for result in results:
            print(f"{'ok' if result['ok'] else 'FAIL':5}{result['name']:10}{result['detail']}")
    raise typer.Exit(0 if is_well else 1)


def _check_fabric(client: GatewayClient, worker: str, as_json: bool) -> bool:
    links = client.send("POST", "/v1/cluster/fabric", json={"worker": worker}).json()["links"]
    if not links:
        raise UserError("there is no pair of ready workers that may exchange snapshots")
    for link in links:
        link["moved_bytes"] = int(link["moved_bytes"])  # protobuf's JSON has it as a string
        link["bytes_per_second"] = round(link["moved_bytes"] / (link["seconds"] or 1))
    num_failed = sum(bool(link["error"]) for link in links)
    if as_json:
        print(json.dumps({"ok": not num_failed, "links": links}))
    else:
        Console().print(fabric_table(links))
        print(f"{len(links) - num_failed} of {len(links)} transfers passed their checksums")
    return not num_failed


def _vllm(config: Config) -> str:
    wanted = next(line for line in requires("baton-serve") or () if line.startswith("vllm=="))
    try:
        installed = version("vllm")
    except PackageNotFoundError:
        raise UserError(f"vLLM is missing: install {wanted}") from None
    if f"vllm=={installed.partition('+')[0]}" != wanted:
        raise UserError(f"vLLM is {installed}, and Baton needs {wanted}")
    return installed


def _mooncake(config: Config) -> str:
    preflight.check_mooncake()
    return f"loads; transfers use {config.transfer.protocol}"


def _device(config: Config) -> str:
    if count_gpus() and count_amd_gpus():
        return f"{count_gpus()} AMD GPU(s), on which Baton is untested"
    return f"{count_gpus()} GPU(s)" if count_gpus() else "no GPU: models run on the CPU, in fp32"


def _model(config: Config) -> str:
    folder = configured_model(config, with_weights=False).folder
    preflight.check_cache_kinds(config, folder)
    preflight.check_device(config, folder)
    preflight.check_memory(config, configured_model(config))
    return f"{config.model} fits in {preflight.available_memory_bytes() / 1e9:.1f} GB of memory"


def _ports(config: Config) -> str:
    """Not a failure: the likeliest owner is a cluster that is already up."""
    try:
        for port in (config.port, config.router_port):
            preflight.check_port(config.host, port)
    except UserError as error:
        return f"{error}; `baton up` will need another --port"
    return f"{config.port} and {config.router_port} are free"

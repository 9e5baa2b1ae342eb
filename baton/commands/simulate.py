"""`baton simulate`."""

import json
from typing import Annotated

import typer
from pydantic import TypeAdapter, ValidationError
from rich.console import Console

from baton.client import GatewayClient
from baton.commands import options
from baton.simulation import options as shared
from cluster_api.config.section import Bytes
from cluster_api.errors import UserError


def register(app: typer.Typer) -> None:
    app.command()(simulate)


def simulate(
    trace: shared.Trace = "synthetic",
    prefill: Annotated[int, shared.number("Prefill workers; 0 is colocated.")] = 2,
    decode: Annotated[int, shared.number("Decode workers.", 1)] = 4,
    pool: Annotated[str, typer.Option(help="The pool's size, such as 2TB.")] = "0",
    policy: Annotated[
        list[str] | None,
        typer.Option(help="baton, attention-only, sticky or round-robin. By default, all."),
    ] = None,
    sessions: shared.Sessions = None,
    turns: shared.Turns = None,
    scale: shared.Scale = 1.0,
    time_scale: shared.TimeScale = 1.0,
    max_think_seconds: shared.MaxThink = 10.0,
    ramp_seconds: shared.Ramp = 60.0,
    concurrency: shared.Concurrency = None,
    block_tokens: shared.BlockTokens = 512,
    first_token_target: shared.FirstTokenTarget = 2.0,
    inter_token_target: shared.InterTokenTarget = 0.1,
    hardware_file: shared.HardwareFile = None,
    url: shared.MeasuredUrl = None,
    api_key: options.ApiKey = None,
    ca_file: options.CaFile = None,
    server_name: options.ServerName = None,
    config_file: options.ConfigFile = None,
    settings: options.Settings = None,
    as_json: options.AsJson = False,
) -> None:
    """Run traffic through the router's own code over modelled workers, beside simpler policies."""
    from baton.bench.workload import scale_time
    from baton.simulation.policies import Policy
    from baton.simulation.report import summary_table
    from baton.simulation.results import SimulationTargets
    from baton.simulation.scenario import (
        ClusterShape,
        Scenario,
        choose_hardware,
        fit_clients,
        read_sessions,
    )

    if prefill + decode > shared.MAX_WORKERS:
        raise UserError(f"at most {shared.MAX_WORKERS} workers, not {prefill + decode}")
    if unknown := set(policy or ()) - set(Policy):
        raise UserError(f"--policy takes {', '.join(Policy)}; not {min(unknown)!r}")
    shape = ClusterShape(prefill, decode, _read_size(pool))
    cluster = GatewayClient(url, api_key, 10, ca_file, server_name) if url else None
    hardware = choose_hardware(hardware_file, cluster)
    loaded = read_sessions(trace, scale, sessions, turns, block_tokens)
    timed = scale_time(loaded, time_scale, max_think_seconds)
    clients = fit_clients(timed, sessions, ramp_seconds, hardware)
    targets = SimulationTargets(first_token_target, inter_token_target)
    config = options.read_config(config_file, settings, {})
    scenario = Scenario(
        clients, hardware.with_host_tiers(config.host_cache), targets, config, concurrency
    )
    summaries = {
        str(name): scenario.run_in_view(shape, Policy(name))
        for name in dict.fromkeys(policy or Policy)
    }
    if as_json:
        figures = {name: summary.as_dict() for name, summary in summaries.items()}
        print(json.dumps({**scenario.describe(), **vars(shape), "policies": figures}))
    else:
        print(f"Simulated, not measured: {len(clients)} sessions on {shape} workers.")
        Console().print(summary_table(summaries))


def _read_size(text: str) -> int:
    try:
        return min(int(TypeAdapter(Bytes).validate_python(text)), 1 << 60)
    except ValidationError:
        raise UserError(f"--pool takes a size such as 512GB, not {text!r}") from None

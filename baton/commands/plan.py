"""`baton plan`."""

import io
import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from baton.client import GatewayClient
from baton.commands import options
from baton.simulation import options as shared
from cluster_api.errors import UserError


def register(app: typer.Typer) -> None:
    app.command()(plan)


def plan(
    trace: shared.Trace = "synthetic",
    attainment: Annotated[
        float, shared.number("The share of requests that must meet both targets.", 0, 1, True)
    ] = 0.9,
    max_workers: Annotated[
        int, shared.number("The largest cluster to try.", 1, shared.MAX_WORKERS)
    ] = 256,
    plot: Annotated[Path, typer.Option(help="A .png, .svg or .pdf.")] = Path("baton-plan.png"),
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
    """Find the prefill workers, decode workers and pool that traffic needs, by simulation."""
    from baton.bench.workload import scale_time
    from baton.simulation import report
    from baton.simulation.planner import Planner
    from baton.simulation.plots import plot_advice
    from baton.simulation.results import SimulationSummary, SimulationTargets
    from baton.simulation.scenario import (
        ClusterShape,
        Scenario,
        choose_hardware,
        fit_clients,
        read_sessions,
    )

    file_format = plot.suffix[1:].lower()
    if file_format not in ("png", "svg", "pdf") or not plot.parent.is_dir():
        raise UserError(f"--plot takes a .png, .svg or .pdf in a folder that exists, not {plot}")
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
    # Two workers for each open session leave nothing to wait for.
    most = min(max_workers, 2 * min(len(clients), concurrency or len(clients)))

    def run(shape: ClusterShape) -> SimulationSummary:
        summary = scenario.run_in_view(shape)
        print(f"Tried {report.describe_trial(shape, summary)}", file=sys.stderr, flush=True)
        return summary

    advice, picture = Planner(run, attainment, scenario.count_gpus).advise(most), io.BytesIO()
    if as_json:
        print(
            json.dumps({**scenario.describe(), **report.advice_as_dict(advice), "plot": str(plot)})
        )
    else:
        print(report.advice_in_words(advice, attainment))
        if shapes := [shape for shape in (advice.disaggregated, advice.colocated) if shape]:
            Console().print(
                report.summary_table({str(shape): advice.trials[shape] for shape in shapes})
            )
        given = f"learnt by {url}" if url else hardware_file and f"from {hardware_file}"
        print(report.assumptions_in_words(scenario, given or "assumed for B300s, not measured"))
        print(f"Plot: {plot}")
    plot_advice(advice, attainment, picture, file_format)
    try:
        plot.write_bytes(picture.getvalue())
    except OSError as error:
        raise UserError(f"cannot write {plot}: {error.strerror}") from None
    raise typer.Exit(0 if advice.best else 1)

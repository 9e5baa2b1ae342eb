"""`baton verify`."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton.client import GatewayClient
from baton.commands import options
from baton.verify.cases import (
    NUM_ANSWER_TOKENS,
    Case,
    CaseResult,
    CaseRunner,
    lengths_around_block_edges,
)
from baton.verify.verdicts import Verdict, judge_by_noise, judge_by_tolerance
from cluster_api.errors import UserError

_FLOAT32_TOLERANCE = 1e-4


def register(app: typer.Typer) -> None:
    app.command()(verify)


def verify(
    context: typer.Context,
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ApiKey = None,
    ca_file: options.CaFile = None,
    server_name: options.ServerName = None,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0, help="On logprobs. By default 1e-4 in float32, and otherwise measured."
        ),
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            min=1, help="Prompts checked at once. By default 1, or 4 if noise is measured."
        ),
    ] = None,
    chaos: Annotated[
        bool, typer.Option("--chaos", help="Start a cluster, and break it under load.")
    ] = False,
    model: Annotated[str, typer.Option(help="With --chaos: the model to serve.")] = "k3-mini",
    requests: Annotated[int, typer.Option(min=1, help="With --chaos: at least so many.")] = 400,
    faults: Annotated[int, typer.Option(min=0, help="With --chaos: how many.")] = 6,
    seed: Annotated[int, typer.Option(help="With --chaos: of the requests and faults.")] = 0,
    as_json: options.AsJson = False,
) -> None:
    """Compare disaggregated, cached and local answers of a running cluster."""
    if chaos:
        if context.get_parameter_source("url").name == "COMMANDLINE":  # type: ignore[union-attr]
            raise UserError("--chaos breaks only a cluster that it starts itself: leave out --url")
        from baton.chaos.command import verify_chaos

        raise typer.Exit(
            0 if verify_chaos(model, requests, faults, seed, tolerance, as_json) else 1
        )
    client = GatewayClient(url, api_key, ca_file=ca_file, server_name=server_name)
    workers = [worker for worker in client.cluster()["workers"] if worker["state"] == "ready"]
    if not workers:
        raise UserError("no worker is ready")
    if tolerance is None and all(worker["traits"]["dtype"] == "float32" for worker in workers):
        tolerance = _FLOAT32_TOLERANCE
    room = min(worker["max_tokens"] for worker in workers) - 4 * NUM_ANSWER_TOKENS
    lengths = lengths_around_block_edges({worker["block_size"] for worker in workers}, room)
    if not lengths:
        raise UserError("the workers' context is too short to verify: raise --max-model-len")
    can_split = any(worker["role"] == "prefill" for worker in workers)
    runner = CaseRunner(client, client.model()["id"], can_split, measures_noise=tolerance is None)
    with ThreadPoolExecutor(concurrency or (4 if tolerance is None else 1)) as threads:

        def run(cases: Sequence[Case]) -> list[CaseResult]:
            return list(threads.map(runner, cases))

        if tolerance is None:
            verdict = judge_by_noise(run, lengths)
        else:
            verdict = judge_by_tolerance(run, lengths, tolerance)
    is_ok = not any(check.problem for check in verdict.checks)
    if as_json:
        print(json.dumps({"ok": is_ok, **asdict(verdict)}))
    else:
        Console().print(_table(verdict))
        print(_summary(verdict))
    raise typer.Exit(0 if is_ok else 1)


def _table(verdict: Verdict) -> Table:
    errors = ["RMS error", "limit"] if verdict.noise else ["equal tokens", "logprob error"]
    table = Table("path", "prompt", "cached", *errors, "result", box=None)
    for each in verdict.checks:
        path = each.path + (f", {each.num_state_probes} probes" if each.num_state_probes else "")
        if verdict.noise:
            errors = [f"{each.rms_logprob_error:.3f}", f"{each.limit:.3f}"]
        else:
            errors = [str(each.num_equal_tokens), f"{each.max_logprob_error:.1e}"]
        passed = "ok" if each.rms_logprob_error else "ok, exact"
        result = Text(each.problem or passed, "red" if each.problem else "green")
        table.add_row(
            path, str(each.num_prompt_tokens), str(each.num_cached_tokens), *errors, result
        )
    return table


def _summary(verdict: Verdict) -> str:
    count = f"{sum(not check.problem for check in verdict.checks)} of {len(verdict.checks)} match"
    if not verdict.noise:
        return f"{count}, within {verdict.tolerance:g}"
    return (
        f"{count}. Measured noise: {verdict.noise['random']:.3f} on random prompts, "
        f"{verdict.noise['state_probe']:.3f} on state probes"
    )

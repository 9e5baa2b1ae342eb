"""`baton bench`."""

import json
import math
import re
import secrets
from pathlib import Path
from typing import Annotated, Any

import typer

from baton.commands import options
from cluster_api.errors import UserError

_HEADER = re.compile(r"([\w-]+)[ \t]*:[ \t]*([ -~]*)", re.ASCII)


def register(app: typer.Typer) -> None:
    app.command()(bench)


def _positive(parameter: typer.CallbackParam, value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise UserError(f"{parameter.opts[0]} must be a number above 0, not {value}")
    return value


def _not_negative(parameter: typer.CallbackParam, value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise UserError(f"{parameter.opts[0]} must be a number from 0 up, not {value}")
    return value


def _above_zero(text: str) -> Any:
    return typer.Option(help=text, callback=_positive)


def _from_zero(text: str) -> Any:
    return typer.Option(help=text, callback=_not_negative)


def bench(
    url: Annotated[
        str, typer.Option(envvar="BATON_URL", help="Any OpenAI-compatible server.")
    ] = options.DEFAULT_URL,
    trace: Annotated[
        str, typer.Option(help="A trace's file, archive or folder, or 'synthetic'.")
    ] = "synthetic",
    scale: Annotated[float, _above_zero("Multiplies every prompt's and answer's length.")] = 1.0,
    time_scale: Annotated[float, _from_zero("Multiplies pauses and arrival times.")] = 1.0,
    max_think_seconds: Annotated[float, _from_zero("Caps each pause between turns.")] = 10.0,
    sessions: Annotated[int | None, _above_zero("Only the first so many sessions.")] = None,
    turns: Annotated[int | None, _above_zero("Only each session's first turns.")] = None,
    concurrency: Annotated[int | None, _above_zero("The most sessions open at once.")] = None,
    max_seconds: Annotated[float | None, _above_zero("Stop then, and report.")] = None,
    first_token_target: Annotated[float, _above_zero("For goodput, in seconds.")] = 2.0,
    inter_token_target: Annotated[float, _above_zero("For goodput, in seconds.")] = 0.1,
    timeout_seconds: Annotated[float, _above_zero("For one whole answer.")] = 600.0,
    retries: Annotated[int, _from_zero("After a 429, each when Retry-After says.")] = 3,
    block_tokens: Annotated[int, _above_zero("Tokens to a hash id in a Mooncake trace.")] = 512,
    seed: Annotated[int | None, _from_zero("For the prompts. By default new, so cold.")] = None,
    model: Annotated[str | None, typer.Option(help="By default the server's first.")] = None,
    api_key: options.ApiKey = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="NAME:VALUE", help="Such as x-baton-route:local.")
    ] = None,
    extra_body: Annotated[
        str, typer.Option(metavar="JSON", help="Fields for each request; null leaves one out.")
    ] = "{}",
    out: Annotated[
        Path | None, typer.Option(help="A folder for summary.json, turns.jsonl and plots.png.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Replay agent traffic against a server; report latency, goodput, reuse and bytes moved."""
    from baton.bench import runner, workload
    from baton.bench.endpoint import Endpoint
    from baton.bench.replay import TraceReplay
    from baton.bench.summary import BenchTargets
    from baton.bench.traces import load_sessions

    headers = _read_headers(header or [], api_key)
    endpoint = Endpoint(url, model, headers, _read_body(extra_body), timeout_seconds)
    chosen = workload.limit(load_sessions(trace, scale, sessions, block_tokens), turns)
    chosen = workload.scale_time(chosen, time_scale, max_think_seconds)
    replay = TraceReplay(endpoint, secrets.randbits(32) if seed is None else seed, retries)
    targets = BenchTargets(first_token_target, inter_token_target)
    about = {"trace": trace, "scale": scale, "time_scale": time_scale}
    run = runner.Run(replay, chosen, targets, concurrency, max_seconds, out, about)
    raise typer.Exit(0 if run.execute(as_json) else 1)


def _read_headers(given: list[str], api_key: str | None) -> dict[str, str]:
    headers = {}
    for text in [*([f"authorization: Bearer {api_key.strip()}"] if api_key else []), *given]:
        if not (match := _HEADER.fullmatch(text)):
            raise UserError("--header takes NAME:VALUE; it and --api-key take printable ASCII")
        headers[match[1].lower()] = match[2]
    return headers


def _read_body(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise UserError(f"--extra-body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise UserError("--extra-body takes a JSON object")
    return fields

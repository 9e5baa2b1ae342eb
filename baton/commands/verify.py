"""`baton verify`."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from baton import options
from baton.client import GatewayClient
from baton.parity import Comparison, check_length, lengths_around_block_edges
from cluster_api.errors import UserError

_NUM_ANSWER_TOKENS = 12
# In 16 bits, a result depends on how a prompt was chunked and what shared its batch.
_TOLERANCES = {"float32": 1e-4}
_LOW_PRECISION_TOLERANCE = 0.15


def register(app: typer.Typer) -> None:
    app.command()(verify)


def verify(
    context: typer.Context,
    url: options.Url = options.DEFAULT_URL,
    api_key: options.ApiKey = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="On logprobs. By default, from the model's dtype.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Lengths checked at once.")] = 1,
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
    client = GatewayClient(url, api_key)
    workers = [worker for worker in client.cluster()["workers"] if worker["state"] == "ready"]
    if not workers:
        raise UserError("no worker is ready")
    if tolerance is None:
        dtypes = {worker["traits"]["dtype"] for worker in workers}
        tolerance = max(_TOLERANCES.get(dtype, _LOW_PRECISION_TOLERANCE) for dtype in dtypes)
    room = min(worker["max_tokens"] for worker in workers) - 4 * _NUM_ANSWER_TOKENS
    lengths = lengths_around_block_edges({worker["block_size"] for worker in workers}, room)
    can_split = any(worker["role"] == "prefill" for worker in workers)
    model = client.model()["id"]
    with ThreadPoolExecutor(concurrency) as threads:
        groups = threads.map(
            lambda n: check_length(client, model, n, can_split, tolerance, _NUM_ANSWER_TOKENS),
            lengths,
        )
        results = [result for group in groups for result in group]
    num_failed = sum(bool(result.problem) for result in results)
    if as_json:
        checks = [asdict(result) for result in results]
        print(json.dumps({"ok": not num_failed, "tolerance": tolerance, "checks": checks}))
    else:
        Console().print(_table(results))
        print(f"{len(results) - num_failed} of {len(results)} match, within {tolerance:g}")
    raise typer.Exit(1 if num_failed else 0)


def _table(results: list[Comparison]) -> Table:
    table = Table("path", "prompt", "cached", "equal tokens", "logprob error", "result", box=None)
    for each in results:
        counts = each.num_prompt_tokens, each.num_cached_tokens, each.num_equal_tokens
        verdict = Text(each.problem or "ok", "red" if each.problem else "green")
        table.add_row(each.path, *map(str, counts), f"{each.max_logprob_error:.1e}", verdict)
    return table

"""What `baton verify --chaos` prints."""

import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from rich.console import Console
from rich.table import Table

from baton.chaos.run import run_chaos


def verify_chaos(
    model: str,
    num_requests: int,
    num_faults: int,
    seed: int,
    tolerance: float | None,
    as_json: bool,
) -> bool:
    """Whether it passed."""
    folder = Path(tempfile.mkdtemp(prefix="baton-chaos-"))
    result = run_chaos(
        model,
        num_requests,
        num_faults,
        seed,
        tolerance,
        folder,
        lambda t: print(t, file=sys.stderr),
    )
    if as_json:
        print(json.dumps({"ok": not result.problems, **asdict(result)}))
        return not result.problems
    table = Table("fault", "longest pause (s)", "whole again after (s)", "beside", box=None)
    for fault in result.faults:
        table.add_row(*map(str, fault.values()))
    Console().print(table)
    for name, (before, after) in result.memory_mib.items():
        print(f"{name} held {before} MiB in the third quarter, and {after} MiB in the last")
    print(f"{result.num_reloads} reloads from a host tier, {result.num_pool_reads} from the pool")
    print(
        f"{result.num_requests} requests, {result.num_tokens} tokens and {len(result.faults)} "
        f"faults in {result.seconds} s: {result.num_wrong} wrong, {result.num_failed} failed, "
        f"{result.num_hung} hung; {result.leased_bytes} bytes leased, {result.leaked_bytes} leaked"
    )
    print("\n".join(result.problems) or "Passed")
    return not result.problems

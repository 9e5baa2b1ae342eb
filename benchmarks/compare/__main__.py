"""python -m benchmarks.compare --trace SESSIONS --out FOLDER [-- VLLM_FLAGS]"""

import argparse
import asyncio
import gc
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import uvloop

from baton.launch.preflight import available_memory_bytes
from benchmarks.compare.connectors import has_router
from benchmarks.compare.lineup import KINDS, check_names, choose_systems
from benchmarks.compare.output import Output
from benchmarks.compare.run import PARTS, Comparison, pack
from benchmarks.compare.sessions import choose_sessions, count_sessions, describe_needs
from benchmarks.compare.sizes import PRESETS, Sizes, read_sizes
from benchmarks.compare.systems import System
from benchmarks.compare.table import render_table
from cluster_api.errors import UserError
from k3_cpu.plugin import has_gpu


def parse_arguments(given: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", allow_abbrev=False)
    add = parser.add_argument
    many: dict[str, Any] = {"action": "append", "default": []}
    add("--out", type=Path, required=True, help="for results.{json,md,png} and logs.tar.gz")
    add("--trace", help="the sessions to replay, as for baton bench")
    add("--preset", choices=PRESETS, default="gpu" if has_gpu() else "cpu")
    add("--size", **many, metavar="NAME=VALUE", help=", ".join(Sizes.model_fields))
    add("--parts", type=_names, default=["cold", "fleet", "burst"], help=",".join(PARTS))
    add("--systems", type=_names, help=f"of {','.join(KINDS)}, and any copy or variant")
    add("--routes", type=_names, default=["auto"], help="Baton's rows")
    add("--set", **many, metavar="KEY=VALUE", help="a setting for every Baton system")
    add("--copy", **many, metavar="NAME:SYSTEM", help="another system of that kind")
    add("--variant", **many, metavar="NAME:KEY=VALUE", help="a setting for one Baton, new or not")
    add("--variant-routes", type=_names, default=["auto"], help="the rows of a new Baton")
    add("--flag", **many, metavar="NAME:FLAG", help="a vLLM flag for one system")
    add("--env", **many, metavar="NAME:KEY=VALUE", help="an environment variable for one system")
    add("--own-size", **many, metavar="NAME:SIZE=VALUE", help="a size for one system")
    add("--own-parts", **many, metavar="NAME:PARTS", help="in place of --parts, for one system")
    add("--rival-flag", **many, metavar="FLAG", help="for the systems that are plain vLLM")
    add("--no-router", action="store_true", help="drive the connectors from the client")
    add("--max-engines", type=int, help="alive at once; by default what a GPU holds, or one system")
    add("--start-seconds", type=float, default=300, help="a system's time to start")
    add("--wait-seconds", type=float, default=90, help="a ready system's wait for others to start")
    add("--max-seconds", type=float, help="stop then, and report what there is")
    add("vllm_flags", nargs="*", help="after --, for every engine")
    return parser.parse_args(given)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def describe_machine(max_engines: int | None) -> tuple[str, Callable[[list[System]], bool]]:
    """Its name, and whether some systems may be alive at once."""
    name, gpu_bytes, host_bytes = f"{len(os.sched_getaffinity(0))} CPU cores", 0, 0
    if has_gpu():
        query = ["nvidia-smi", "--query-gpu=name,memory.free", "--format=csv,noheader,nounits"]
        card, mebibytes = subprocess.check_output(query, text=True).splitlines()[0].split(",")
        name, gpu_bytes = f"one {card}, {name}", int(mebibytes) << 20
        host_bytes = available_memory_bytes()

    def fits(systems: list[System]) -> bool:
        if max_engines:
            return sum(system.num_engines for system in systems) <= max_engines
        return (
            sum(system.gpu_bytes for system in systems) <= gpu_bytes
            and sum(system.host_bytes for system in systems) <= host_bytes
        )

    return name, fits


async def compare(
    comparison: Comparison, waves: list[list[System]], output: Output, arguments: argparse.Namespace
) -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    spent_seconds = time.time() - psutil.Process().create_time()
    saver = asyncio.create_task(output.keep_saving_logs())
    with suppress(asyncio.CancelledError, TimeoutError):
        async with asyncio.timeout(arguments.max_seconds and arguments.max_seconds - spent_seconds):
            for wave in waves:
                print(f"Starting {', '.join(system.name for system in wave)}", flush=True)
                limits = arguments.start_seconds, arguments.wait_seconds
                await comparison.measure(wave, *limits)
    saver.cancel()


def main() -> int:
    arguments = parse_arguments()
    routes = [*arguments.routes, *arguments.variant_routes]
    check_names("--routes", routes, ["auto", "disaggregated", "local"])
    sizes = read_sizes(arguments.preset, arguments.size)
    arguments.out.mkdir(parents=True, exist_ok=True)
    logs = Path(tempfile.mkdtemp(prefix="baton-compare-"))
    print(f"Preparing {sizes.model}; logs are in {logs}", flush=True)
    systems = choose_systems(arguments, logs)
    num_sessions = max(count_sessions(system.setup) for system in systems)
    sessions = choose_sessions(arguments.trace, sizes, num_sessions) if num_sessions else []
    machine, fits = describe_machine(arguments.max_engines)
    waves = pack(systems, fits)
    needs = (note for system in systems for note in describe_needs(system.setup, sessions))
    notes = list(dict.fromkeys(needs))
    about = {
        "command": shlex.join(sys.argv[1:]),
        "machine": machine,
        "vllm": version("vllm"),
        "with_vllm_router": has_router() and not arguments.no_router,
        "waves": [[system.name for system in wave] for wave in waves],
        "sizes": sizes.model_dump(),
        "notes": notes,
    }
    print(*notes, f"Waves: {about['waves']}", sep="\n", flush=True)
    output = Output(arguments.out, logs)
    comparison = Comparison(sessions, output, about)
    gc.freeze()  # a full collection of what is loaded by now would stall the timing of tokens
    uvloop.run(compare(comparison, waves, output, arguments))
    output.save_logs()
    print(render_table(comparison.results), flush=True)
    return 1 if comparison.results["errors"] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(f"error: {error}")

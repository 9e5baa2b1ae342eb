"""python -m benchmarks.compare --trace SESSIONS --out FOLDER [-- VLLM_FLAGS]"""

import argparse
import asyncio
import os
import shlex
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import uvloop

from baton.bench.traces import load_sessions
from baton.bench.workload import Session, limit, scale_time
from baton.models import find_model
from baton.options import read_config
from benchmarks.compare.connectors import Connectors, has_router
from benchmarks.compare.parts import PARTS
from benchmarks.compare.run import Comparison, pack
from benchmarks.compare.sizes import PRESETS, Sizes, read_sizes
from benchmarks.compare.systems import Baton, Colocated, Setup, System
from benchmarks.compare.table import plot_results, render_table
from cluster_api.errors import UserError
from k3_cpu.plugin import has_gpu

_WORKING_BYTES = 30 << 30  # an engine's graphs, and what torch holds after a 100,000-token prompt


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", allow_abbrev=False)
    add = parser.add_argument
    many = {"action": "append", "default": []}
    add("--out", type=Path, required=True, help="for results.{json,md,png} and logs.tar.gz")
    add("--trace", help="the sessions to replay, as for baton bench")
    add("--preset", choices=PRESETS, default="gpu" if has_gpu() else "cpu")
    add("--size", **many, metavar="NAME=VALUE", help=", ".join(Sizes.model_fields))
    add("--parts", type=_names, default=list(PARTS), help=",".join(PARTS))
    add("--systems", type=_names, help="baton,connectors,colocated and any variant, in order")
    add("--routes", type=_names, default=["auto", "disaggregated"], help="Baton's rows")
    add("--set", **many, metavar="KEY=VALUE", help="a setting for every Baton system")
    add("--variant", **many, metavar="NAME:KEY=VALUE", help="another Baton system; repeatable")
    add("--variant-routes", type=_names, default=["disaggregated"], help="a variant's rows")
    add("--rival-flag", **many, metavar="FLAG", help="for the systems that are plain vLLM")
    add("--no-router", action="store_true", help="drive the connectors from the client")
    add("--max-engines", type=int, help="alive at once; by default what a GPU holds, or one system")
    add("--start-seconds", type=float, default=300, help="a system's time to start")
    add("--max-seconds", type=float, help="stop then, and report what there is")
    add("vllm_flags", nargs="*", help="after --, for every engine")
    return parser.parse_args()


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _check_names(option: str, given: list[str], known: list[str]) -> None:
    if unknown := set(given) - set(known):
        raise UserError(f"{option} takes {', '.join(known)}, not {', '.join(sorted(unknown))}")


def choose_systems(arguments: argparse.Namespace, setup: Setup) -> list[System]:
    with_router = has_router() and not arguments.no_router
    systems: dict[str, System] = {
        "baton": Baton("baton", setup, arguments.set, arguments.routes),
        "connectors": Connectors("connectors", setup, with_router),
        "colocated": Colocated("colocated", setup),
    }
    variants: dict[str, list[str]] = {"baton": list(arguments.set)}
    for variant in arguments.variant:
        name, _, setting = variant.partition(":")
        if not name.isidentifier() or name in systems:
            raise UserError(f"--variant takes a new NAME:KEY=VALUE, not {variant!r}")
        variants.setdefault(name, list(arguments.set)).append(setting)
    for name, settings in variants.items():
        read_config(None, settings, {})
        routes = arguments.routes if name == "baton" else arguments.variant_routes
        systems[name] = Baton(name, setup, settings, routes)
    chosen = arguments.systems or list(systems)
    _check_names("--systems", chosen, list(systems))
    if "connectors" in chosen and not with_router and setup.num_engines > 2:
        raise UserError("more than one engine in a role needs vllm-router")
    return [systems[name] for name in chosen]


def choose_sessions(trace: str | None, sizes: Sizes) -> list[Session]:
    """The first that fit the context, each cut to its first turns."""
    if trace is None:
        raise UserError("the replay needs --trace: a file, or synthetic")
    sessions = load_sessions(trace, sizes.scale, max_sessions=4 * sizes.sessions)
    if not (sessions := limit(sessions, sizes.turns, sizes.context_tokens)[: sizes.sessions]):
        raise UserError("no session fits the context")
    return scale_time(sessions, 0)


def describe_machine(setup: Setup) -> tuple[str, int]:
    """Its name, and how many engines may be alive at once."""
    cores = f"{len(os.sched_getaffinity(0))} CPU cores"
    if not has_gpu():
        return cores, 1
    query = ["nvidia-smi", "--query-gpu=name,memory.free", "--format=csv,noheader,nounits"]
    name, mebibytes = subprocess.check_output(query, text=True).splitlines()[0].split(",")
    each = setup.files.weight_bytes + setup.sizes.cache_bytes + _WORKING_BYTES
    # The colocated engine's cache is twice the others'.
    return f"one {name}, {cores}", ((int(mebibytes) << 20) - setup.sizes.cache_bytes) // each


async def compare(
    comparison: Comparison, waves: list[list[System]], arguments: argparse.Namespace
) -> None:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError, TimeoutError):
        async with asyncio.timeout(arguments.max_seconds):
            for wave in waves:
                print(f"Starting {', '.join(system.name for system in wave)}", flush=True)
                await comparison.measure(wave, arguments.parts, arguments.start_seconds)


def main() -> int:
    arguments = parse_arguments()
    _check_names("--parts", arguments.parts, list(PARTS))
    routes = [*arguments.routes, *arguments.variant_routes]
    _check_names("--routes", routes, ["auto", "disaggregated", "local"])
    sizes = read_sizes(arguments.preset, arguments.size)
    sessions = choose_sessions(arguments.trace, sizes) if "replay" in arguments.parts else []
    arguments.out.mkdir(parents=True, exist_ok=True)
    logs = Path(tempfile.mkdtemp(prefix="baton-compare-"))
    print(f"Preparing {sizes.model}; logs are in {logs}", flush=True)
    setup = Setup(sizes, find_model(sizes.model), logs, arguments.vllm_flags, arguments.rival_flag)
    machine, max_engines = describe_machine(setup)
    waves = pack(choose_systems(arguments, setup), arguments.max_engines or max_engines)
    about = {
        "command": shlex.join(sys.argv[1:]),
        "machine": machine,
        "vllm": version("vllm"),
        "with_vllm_router": has_router() and not arguments.no_router,
        "waves": [[system.name for system in wave] for wave in waves],
        "sizes": sizes.model_dump(),
    }
    comparison = Comparison(sizes, sessions, arguments.out, about)
    uvloop.run(compare(comparison, waves, arguments))
    print(render_table(comparison.results), flush=True)
    with tarfile.open(arguments.out / "logs.tar.gz", "w:gz") as archive:
        archive.add(logs, "logs")
    plot_results(comparison.results, arguments.out / "results.png")
    return 1 if comparison.results["errors"] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except UserError as error:
        sys.exit(f"error: {error}")

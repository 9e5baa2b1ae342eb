"""From the command line to the systems that are compared."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

from baton.models import find_model
from benchmarks.compare.cluster import Baton
from benchmarks.compare.connectors import Connectors, has_router
from benchmarks.compare.kernels import TIMER_FLAG, timer_environment
from benchmarks.compare.run import PARTS
from benchmarks.compare.sizes import read_sizes
from benchmarks.compare.systems import Colocated, Setup, System
from cluster_api.errors import UserError
from k3_cpu.plugin import has_gpu

KINDS = ("baton", "colocated", "connectors", "baton_tcp", "baton_colocated", "connectors_tcp")
_DEFAULT = KINDS[:3]


def check_names(option: str, given: Iterable[str], known: Sequence[str]) -> None:
    if unknown := set(given) - set(known):
        raise UserError(f"{option} takes {', '.join(known)}, not {', '.join(sorted(unknown))}")


def choose_systems(arguments: argparse.Namespace, logs: Path) -> list[System]:
    kinds = {kind: kind for kind in KINDS}
    for name, kind in _pairs("--copy", arguments.copy):
        check_names("--copy", [kind], KINDS)
        if name in kinds:
            raise UserError(f"--copy takes a new name, not {name}")
        kinds[name] = kind
    for name, _ in _pairs("--variant", arguments.variant):
        if not kinds.setdefault(name, "baton").startswith("baton"):
            raise UserError(f"--variant takes Baton's settings: give {name} a --flag")
    for option in ("flag", "env", "own_size", "own_parts"):
        shown = f"--{option.replace('_', '-')}"
        check_names(shown, dict(_pairs(shown, getattr(arguments, option))), list(kinds))
    chosen = arguments.systems or [*_DEFAULT, *list(kinds)[len(KINDS) :]]
    check_names("--systems", chosen, list(kinds))
    return [_build(name, kinds[name], arguments, logs) for name in dict.fromkeys(chosen)]


def _build(name: str, kind: str, arguments: argparse.Namespace, logs: Path) -> System:
    def own(given: list[str]) -> list[str]:
        return [each.partition(":")[2] for each in given if each.startswith(f"{name}:")]

    is_baton, is_tcp = kind.startswith("baton"), kind.endswith("_tcp")
    sizes = read_sizes(arguments.preset, [*arguments.size, *own(arguments.own_size)])
    flags = [*arguments.vllm_flags, *([] if is_baton else arguments.rival_flag)]
    environment = dict(each.partition("=")[::2] for each in own(arguments.env))
    parts = [part for each in own(arguments.own_parts) for part in each.split(",")]
    parts = ["fleet" if part == "replay" else part for part in parts or arguments.parts]
    check_names("--parts", parts, PARTS)
    if "kernels" in parts:
        (folder := logs / f"{name}-kernels").mkdir()
        flags, environment = [TIMER_FLAG, *flags], timer_environment(folder) | environment
    flags += own(arguments.flag)
    setup = Setup(sizes, find_model(sizes.model), logs, flags, environment, parts)
    if is_baton:
        transport = ["transfer.protocol=tcp"] if is_tcp else []
        settings = [*arguments.set, *transport, *own(arguments.variant)]
        routes = arguments.routes if name in KINDS else arguments.variant_routes
        return Baton(name, setup, settings, routes, is_colocated=kind == "baton_colocated")
    if kind == "colocated":
        return Colocated(name, setup)
    protocol = "nvlink_intra" if has_gpu() and not is_tcp else "tcp"
    return Connectors(name, setup, has_router() and not arguments.no_router, protocol)


def _pairs(option: str, given: Sequence[str]) -> list[tuple[str, str]]:
    pairs = [each.partition(":")[::2] for each in given]
    for text, (name, value) in zip(given, pairs, strict=True):
        if not (name.isidentifier() and value):
            raise UserError(f"{option} takes a system's name, a colon and a value, not {text!r}")
    return pairs

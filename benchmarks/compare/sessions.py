"""Which recorded sessions are replayed, when they start, and how much cache they need."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from baton.bench.traces import load_sessions
from baton.bench.workload import Session, limit, scale_time
from baton.models import ModelFiles
from benchmarks.compare.sizes import Sizes
from benchmarks.compare.systems import Setup
from cluster_api.errors import UserError
from k3_cpu.plugin import has_gpu


def count_sessions(setup: Setup) -> int:
    """How many a system's parts replay."""
    sizes = setup.sizes
    needs = {"fleet": max(sizes.loads), "burst": sizes.burst_sessions, "verify": min(sizes.loads)}
    return max((needs.get(part, 0) for part in setup.parts), default=0)


def choose_sessions(trace: str | None, sizes: Sizes, count: int) -> list[Session]:
    """The first `count` whose first `sizes.turns` turns all fit the context."""
    if trace is None:
        raise UserError("fleet, burst and verify need --trace: a file, or synthetic")
    chosen = [
        session
        for session in limit(load_sessions(trace, sizes.scale, 8 * count), sizes.turns)
        if len(session.turns) > sizes.prime_turns
        and limit([session], max_tokens=sizes.context_tokens) == [session]
    ]
    if len(chosen) < count:
        raise UserError(f"{count} sessions are needed, and {len(chosen)} fit the context")
    return scale_time(chosen[:count], sizes.pause_scale, sizes.max_pause_seconds)


def schedule(
    sessions: Sequence[Session], num_skipped: int, stagger_seconds: float
) -> list[Session]:
    """Each is taken up after `num_skipped` turns, at even steps through `stagger_seconds`."""
    scheduled = []
    for index, session in enumerate(sessions):
        first, *rest = session.turns[num_skipped:]
        turns = tuple(
            replace(turn, earliest_seconds=turn.earliest_seconds - first.earliest_seconds)
            for turn in (replace(first, think_seconds=0.0), *rest)
        )
        scheduled.append(Session(session.name, turns, stagger_seconds * index / len(sessions)))
    return scheduled


def count_peak_tokens(sessions: Sequence[Session], seconds: float) -> int:
    """Each session's longest turn, of those that its pauses let it reach in time."""
    total = 0
    for session in sessions:
        starts = accumulate(turn.think_seconds for turn in session.turns)
        lengths = (
            turn.num_prompt_tokens + turn.num_output_tokens
            for turn, start in zip(session.turns, starts, strict=True)
            if session.start_seconds + start < seconds
        )
        total += max(lengths, default=0)
    return total


def describe_needs(setup: Setup, sessions: Sequence[Session]) -> Iterator[str]:
    sizes, files = setup.sizes, setup.files
    for load in sizes.loads if "fleet" in setup.parts else ():
        fleet = schedule(sessions[:load], sizes.prime_turns, sizes.stagger_seconds)
        yield f"The fleet's {_describe_need(fleet, sizes.fleet_seconds, sizes, files)}"
    if "burst" in setup.parts:
        burst = schedule(sessions[: sizes.burst_sessions], 0, 0)
        yield f"The burst's {_describe_need(burst, sizes.burst_seconds, sizes, files)}"


def _describe_need(
    sessions: Sequence[Session], seconds: float, sizes: Sizes, files: ModelFiles
) -> str:
    num_tokens = count_peak_tokens(sessions, seconds)
    need = f"{num_tokens:,} tokens"
    if files.is_k3:
        config = json.loads((files.folder / "config.json").read_bytes())
        config = config.get("text_config", config)
        kda, element_bytes = config["linear_attn_config"], 2 if has_gpu() else 4
        row = (config["kv_lora_rank"] + config["qk_rope_head_dim"]) * element_bytes
        convolution = 3 * (kda["short_conv_kernel_size"] - 1) * element_bytes
        state = kda["num_heads"] * kda["head_dim"] * (4 * kda["head_dim"] + convolution)
        rows_bytes = num_tokens * row * len(kda["full_attn_layers"])
        states_bytes = len(sessions) * state * len(kda["kda_layers"])
        need += f", or {(rows_bytes + states_bytes) / 2**30:.3g} GiB with one state each"
    return (
        f"{len(sessions)} sessions hold at most {need}. Each system has "
        f"{sizes.total_cache_bytes / 2**30:g} GiB of cache and "
        f"{sizes.total_store_bytes / 2**30:g} GiB of host memory."
    )

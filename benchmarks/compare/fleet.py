"""Recorded sessions for a fixed time: already under way, in a cold burst, or beside `verify`."""

import asyncio
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import count
from typing import Any
from zlib import crc32

from baton.bench.replay import TraceReplay, TurnResult
from baton.bench.summary import BenchTargets, summarise
from baton.bench.texts import Texts
from baton.bench.workload import Session
from benchmarks.compare.parts import FEW_TOKENS, Row
from benchmarks.compare.processes import Process, stop_all
from benchmarks.compare.sessions import schedule
from cluster_api.percentiles import percentile

_TICK_SECONDS = 0.02


async def fleet(row: Row, load: int, run: int) -> None:
    sizes, sessions = row.sizes, row.sessions[:load]
    replay = TraceReplay(row.endpoint, _seed(row, "fleet", load, run))
    began = time.monotonic()
    if sizes.prime_turns:
        await _prime(row, replay, sessions)
    about = {"run": run, "prime_seconds": round(time.monotonic() - began, 1)}
    scheduled = schedule(sessions, sizes.prime_turns, sizes.stagger_seconds)
    await _measure(row, "fleet", replay, scheduled, sizes.fleet_seconds, about)


async def burst(row: Row, run: int) -> None:
    sessions = schedule(row.sessions[: row.sizes.burst_sessions], 0, 0)
    replay = TraceReplay(row.endpoint, _seed(row, "burst", run))
    await _measure(row, "burst", replay, sessions, row.sizes.burst_seconds, {"run": run})


async def verify(row: Row) -> None:
    """Runs `baton verify` while the smallest fleet plays, from cold and over again."""
    sizes, system = row.sizes, row.system
    sessions = schedule(row.sessions[: min(sizes.loads)], 0, sizes.stagger_seconds)
    replays: list[TraceReplay] = []

    async def play() -> None:
        for run in count():
            replays.append(TraceReplay(row.endpoint, _seed(row, "verify", run)))
            await replays[-1].run(sessions)

    options = f"--url={row.endpoint.url}", f"--concurrency={sizes.verify_concurrency}"
    command = [sys.executable, "-m", "baton", "verify", *options]
    process = Process(command, system.setup.logs / f"{system.name}-verify.log", {"COLUMNS": "200"})
    try:
        async with asyncio.TaskGroup() as tasks:
            load = tasks.create_task(play())
            while process.exit_status is None:
                await asyncio.sleep(0.2)
            load.cancel()
    finally:
        row.details["verify"] = {
            "exit_status": process.exit_status,
            "output": process.log.read_text(errors="replace"),
            "turns": [asdict(turn) for replay in replays for turn in replay.results],
        }
        row.record("verify_status", process.exit_status)
        stop_all([process])
    if process.exit_status:
        process.check()


def _seed(row: Row, *names: object) -> int:
    """The same for every system, and another for every run."""
    return crc32(repr((row.index, *names)).encode())


async def _prime(row: Row, replay: TraceReplay, sessions: Sequence[Session]) -> None:
    """Sends each session's last skipped prompt, and takes only the start of its answer."""
    sizes, primers = row.sizes, []
    kept = Texts(_seed(row, "primed"))
    for session in sessions:
        turn = session.turns[sizes.prime_turns - 1]
        answer = turn.answer._replace(num_tokens=FEW_TOKENS)
        primer = replace(turn, answer=answer, think_seconds=0.0, earliest_seconds=0.0)
        primers.append(Session(session.name, (primer,)))
        if sizes.keep_primed_text:
            for span in turn.prompt:
                replay.texts.record(span, kept.tokens([span]).tolist())
    await replay.run(primers, sizes.prime_concurrency, sizes.prime_seconds)
    errors = [turn.error for turn in replay.results if turn.error]
    if errors or len(replay.results) < len(primers):
        raise RuntimeError(f"priming failed: {errors[0] if errors else 'raise prime_seconds'}")
    replay.results.clear()
    await row.system.await_idle()


async def _measure(
    row: Row,
    part: str,
    replay: TraceReplay,
    sessions: Sequence[Session],
    seconds: float,
    about: dict[str, Any],
) -> None:
    sizes, load = row.sizes, len(sessions)
    before, lags = await row.system.count(), [0.0]
    watch = asyncio.create_task(_watch_loop(lags))
    try:
        await replay.run(sessions, sizes.concurrency, seconds)
    finally:
        watch.cancel()
        record = {
            **about,
            "load": load,
            "seconds": replay.seconds,
            "longest_client_lag_seconds": max(lags),
            "turns": [asdict(turn) for turn in replay.results],
            "unfinished": [asdict(turn) for turn in replay.unfinished],
        }
        row.details.setdefault(part, []).append(record)
    targets = BenchTargets(sizes.first_token_target, sizes.inter_token_target)
    figures = judge_run(replay.results, replay.unfinished, replay.seconds, targets)
    if not row.system.reports_reuse:
        del figures["over_ideal"]
    for name, value in figures.items():
        row.record(f"{part}_{name}/{load}", value)
    spent = {name: n - before[name] for name, n in (await row.system.count()).items()}
    record["counters"] = spent
    row.record(f"{part}_failed_transfers/{load}", spent.get("failed_transfers"))
    if "moved_bytes" in spent and (num_turns := figures["turns"]):
        row.record(f"{part}_moved_mb/{load}", spent["moved_bytes"] / 1e6 / num_turns)
    if errors := [turn.error for turn in replay.results if turn.error]:
        raise RuntimeError(f"{len(errors)} turns failed, the first with {errors[0]}")


def judge_run(
    ended: Sequence[TurnResult],
    unfinished: Sequence[TurnResult],
    seconds: float,
    targets: BenchTargets,
) -> dict[str, float | None]:
    """A turn that is late or has failed stays in the percentiles, so that stalling gains nothing.

    One still waiting past its target counts with its wait so far, and a failed one with the run's.
    """
    summary = summarise(ended, seconds, targets)
    turns = [*ended, *unfinished]
    waits, rates, whole_rates = [], [], []
    for turn in turns:
        elapsed = turn.end_seconds - turn.start_seconds
        if turn.first_token_seconds is not None:
            waits.append(turn.first_token_seconds)
        elif turn.error or elapsed > targets.first_token_seconds:
            waits.append(seconds if turn.error else elapsed)
        else:
            continue
        whole_rates.append(turn.num_output_tokens / elapsed)
        if turn.inter_token_seconds:
            rates.append(1 / turn.inter_token_seconds)
    return {
        "turns": summary.num_turns - summary.num_failed,
        "good": summary.num_good,
        "p50_ms": percentile([1000 * wait for wait in waits], 50),
        "p90_ms": percentile([1000 * wait for wait in waits], 90),
        "total_rate": sum(turn.num_output_tokens for turn in turns) / seconds,
        "slow_rate": percentile(rates, 10),
        "slow_whole_rate": percentile(whole_rates, 10),
        "over_ideal": summary.reuse.computed_over_ideal,
        "failed": summary.num_failed,
    }


async def _watch_loop(lags: list[float]) -> None:
    """How late the loop that times tokens wakes up."""
    while True:
        began = time.perf_counter()
        await asyncio.sleep(_TICK_SECONDS)
        lags.append(time.perf_counter() - began - _TICK_SECONDS)

"""The comparison's logic, with stand-ins for its systems."""

import asyncio
import json
import os
import sys
import tarfile
from dataclasses import replace
from importlib.machinery import PathFinder
from types import SimpleNamespace

import pytest

from baton.bench.endpoint import Endpoint, Reply
from baton.bench.replay import TraceReplay, TurnResult
from baton.bench.summary import BenchTargets
from baton.bench.workload import synthetic_sessions
from benchmarks.compare.__main__ import parse_arguments
from benchmarks.compare.fleet import judge_run
from benchmarks.compare.lineup import choose_systems
from benchmarks.compare.output import Output
from benchmarks.compare.parts import inter_token_seconds, lost_seconds
from benchmarks.compare.run import Comparison, pack
from benchmarks.compare.sessions import choose_sessions, count_peak_tokens, schedule
from benchmarks.compare.sizes import read_sizes
from benchmarks.compare.systems import Setup, System
from benchmarks.compare.table import render_table
from cluster_api.errors import UserError


class Served(System):
    def __init__(self, name, setup, server, program="import time; time.sleep(60)"):
        super().__init__(name, setup, 1)
        self.server, self.program = server, program

    async def start(self):
        self.spawn("engine", [sys.executable, "-S", "-c", self.program])
        await self.await_answer(f"{self.server.url}/v1/models")
        return {self.name: Endpoint(self.server.url, "stand-in")}

    async def count(self):
        return {"busy": 0, "moved_bytes": 2e6 * len(self.server.requests)}


@pytest.fixture
def compare(server, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.compare.parts._SETTLE_SECONDS", 0)
    monkeypatch.setattr("benchmarks.compare.systems._POLL_SECONDS", 0)
    monkeypatch.setattr(Output, "plot", lambda *_: None)

    async def run(names, parts, *overrides):
        sizes = read_sizes("smoke", ["loads=2", "stagger_seconds=0", *overrides])
        setup, nowhere = (
            Setup(sizes, None, tmp_path, parts=parts),
            SimpleNamespace(url=f"{server.url}/nowhere"),
        )
        wave = [
            Served(name, setup, *((nowhere, "raise MemoryError") if name == "bad" else (server,)))
            for name in names
        ]
        sessions = synthetic_sessions(2, 2, 40, 20, 10, 5, think_seconds=0)
        about = {"sizes": sizes.model_dump(), "machine": "here"}
        await Comparison(sessions, Output(tmp_path, tmp_path), about).measure(
            wave, start_seconds=60, wait_seconds=60
        )
        assert not any(process.family() for system in wave for process in system.processes)
        return json.loads((tmp_path / "results.json").read_text())

    return run


async def test_a_failed_system_or_part_loses_nothing_else(compare, tmp_path):
    results = await compare(["bad", "good"], ["cold", "warm", "fleet", "burst"], "cold_seconds=0")
    assert list(results["errors"]) == ["bad: start", "good: cold"]
    assert "MemoryError" in results["errors"]["bad: start"]
    samples = results["rows"]["good"]["samples"]
    assert samples["warm_computed_tokens/900/16"] == [17, 17]
    # Priming counts for nothing, in turns, bytes or tokens.
    assert (samples["fleet_turns/2"], samples["burst_turns/2"]) == ([2], [4])
    assert (samples["fleet_moved_mb/2"], samples["fleet_over_ideal/2"]) == ([2], [1])
    assert "good: cold: stopped at its limit" in (tmp_path / "results.md").read_text()


@pytest.mark.parametrize(("is_kept", "num_texts"), [(False, 4), (True, 2)])
async def test_systems_get_the_same_text_and_runs_do_not(compare, server, is_kept, num_texts):
    await compare(["one", "other"], ["fleet"], "runs=2", f"keep_primed_text={is_kept}")
    primers = [tuple(each["prompt"]) for each in server.requests if len(each["prompt"]) == 60]
    inputs = [tuple(each["prompt"][-10:]) for each in server.requests if len(each["prompt"]) == 75]
    assert (len(primers), len(set(primers))) == (8, num_texts)
    assert (len(inputs), len(set(inputs))) == (8, 4)


async def test_a_turn_cut_short_keeps_what_had_come():
    class Stalling(Endpoint):
        async def complete(self, prompt, num_tokens, reply):
            reply.arrivals, reply.num_output_tokens = [(reply.sent_at, 1), (reply.sent_at, 1)], 2
            await asyncio.Event().wait()

    replay = TraceReplay(Stalling("unused"))
    await replay.run(synthetic_sessions(1, 1, 4, 4, 4, 4), max_seconds=0.2)
    (turn,) = replay.unfinished
    assert (replay.results, turn.first_token_seconds, turn.num_output_tokens) == ([], 0, 2)
    assert turn.inter_token_seconds == pytest.approx(turn.end_seconds - turn.start_seconds)


def test_late_and_failed_turns_stay_in_the_percentiles():
    waiting, targets = TurnResult("s", 0, 1, 10, 100), BenchTargets(2, 0.04)
    good = replace(waiting, num_output_tokens=50, first_token_seconds=1, inter_token_seconds=0.02)
    assert judge_run([good], [waiting], 10, targets)["p50_ms"] == 5000
    assert judge_run([good], [replace(waiting, start_seconds=9)], 10, targets)["p50_ms"] == 1000
    assert judge_run([good, replace(waiting, error="no")], [], 10, targets)["p50_ms"] == 5500
    figures = judge_run([good], [good], 10, targets)
    assert [figures[name] for name in ("turns", "good", "total_rate")] == [1, 1, 10]


def test_sessions_are_staggered_and_their_need_counts_the_turns_in_reach():
    sessions = schedule(synthetic_sessions(2, 9, 40, 20, 10, 5, think_seconds=1), 1, 3)
    assert [session.start_seconds for session in sessions] == [0, 1.5]
    assert count_peak_tokens(sessions, 2.2) == (80 + 2 * 15) + 80
    with pytest.raises(UserError, match="2 sessions are needed, and 0 fit"):
        choose_sessions("synthetic", read_sizes("gpu", ["context_tokens=40000"]), 2)


def test_a_copy_has_its_own_flags_and_sizes_and_the_same_total_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.compare.lineup.find_model", str)
    given = "--out=. --copy=big:colocated --flag=big:--x=1 --rival-flag=--y --preset=gpu"
    given += " --variant=even:pool.idle_seconds=1 --own-size=even:baton_prefill_share=0.5"
    given += " --own-parts=even:warm,replay --own-size=big:model=k3-tall"
    systems = choose_systems(parse_arguments(given.split()), tmp_path)
    assert [system.setup.files for system in systems[2:4]] == ["k3-rank", "k3-tall"]
    assert [s.setup.parts for s in systems[3:]] == [["cold", "fleet", "burst"], ["warm", "fleet"]]
    flags = {system.name: system.setup.vllm_flags for system in systems}
    rivals = {"colocated": ["--y"], "connectors": ["--y"], "big": ["--y", "--x=1"]}
    assert flags == {"baton": [], "even": [], **rivals}
    splits = [s.setup.sizes.split_cache(s.setup.sizes.baton_prefill_share) for s in systems]
    assert (splits[0], splits[-1]) == ((6 << 30, 18 << 30), (12 << 30, 12 << 30))
    with pytest.raises(UserError, match=r"--flag takes .* not bog"):
        choose_systems(parse_arguments(["--out=.", "--flag=bog:--x"]), tmp_path)


def test_the_picture_and_the_logs_are_written_whole(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    (logs / "engine.log").write_text("said")
    samples = {"fleet_slow_rate/6": [30, 40], "fleet_total_rate/6": [500], "fleet_turns/6": [9]}
    rows = {"baton": {"samples": samples}, "failed": {"samples": {}}}
    output = Output(tmp_path, logs)
    output.plot({"rows": rows, "sizes": {"model": "m", "loads": [6, 10]}, "machine": "here"})
    output.save_logs()
    assert {path.name for path in tmp_path.iterdir()} == {"logs", "logs.tar.gz", "results.png"}
    with tarfile.open(tmp_path / "logs.tar.gz") as archive:
        assert archive.extractfile("logs/engine.log").read() == b"said"


@pytest.mark.parametrize(
    ("max_engines", "waves"), [(1, ["a", "b", "c", "d"]), (3, ["ac", "b", "d"]), (5, ["abc", "d"])]
)
def test_waves_hold_no_more_than_fits(max_engines, waves):
    counts = {"a": 2, "b": 2, "c": 1, "d": 2}
    packed = pack(list(counts), lambda wave: sum(map(counts.get, wave)) <= max_engines)
    assert ["".join(wave) for wave in packed] == waves


def test_inter_token_time_counts_only_while_every_stream_runs():
    def stream(times):
        return Reply(0, arrivals=[(at, 1) for at in times])

    early, late = stream([0, 0.1, 0.2, *range(1, 9)]), stream([*range(2, 9), 8.1, 8.2])
    assert inter_token_seconds([early, late], 3) == pytest.approx([1, 1, 1])
    with pytest.raises(RuntimeError, match="one stream ended before another began"):
        inter_token_seconds([stream([0, 1]), stream([2, 3])], 3)


def test_a_turn_costs_streams_only_what_exceeds_their_usual_pace():
    times = [0.0, 0.01, 0.02, 0.03, 0.14, 0.15, 0.16, 0.17, 0.5]
    replies = [Reply(0, arrivals=[(time, 1) for time in times])]
    assert lost_seconds(replies, 0.025, 0.165) == pytest.approx(0.1)


def test_a_handoff_is_what_a_system_adds_to_the_colocated_median():
    cold = {"split": [150, 160, 190], "colocated": [90, 100, 500]}
    rows = {name: {"samples": {"cold_ms/8192": ms}, "details": {}} for name, ms in cold.items()}
    table = render_table({"rows": rows, "errors": {}, "sizes": {"model": "m"}, "machine": "here"})
    assert "engine's, 8,192 cold tokens, ms | 60 (50 to 90) |  |" in table


def test_sizes_take_lists_and_refuse_unknown_names():
    assert read_sizes("gpu", ["streams=1,4"]).streams == [1, 4]
    assert read_sizes("gpu", ["sessions=3", "replays=2"]) == read_sizes(
        "gpu", ["loads=3", "runs=2"]
    )
    with pytest.raises(UserError, match="--size stream:"):
        read_sizes("gpu", ["stream=4"])


def test_a_worker_can_import_the_kernel_timer_from_any_directory(tmp_path):
    given = "--out=. --preset=smoke --systems=baton --parts=kernels"
    (system,) = choose_systems(parse_arguments(given.split()), tmp_path)
    paths = system.setup.environment["PYTHONPATH"].split(os.pathsep)
    assert PathFinder.find_spec("benchmarks", paths)

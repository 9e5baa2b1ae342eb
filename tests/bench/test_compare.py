"""The comparison's logic, with stand-ins for its systems."""

import json
import sys
from types import SimpleNamespace

import pytest

from baton.bench.endpoint import Endpoint, Reply
from baton.bench.workload import synthetic_sessions
from benchmarks.compare.parts import inter_token_seconds
from benchmarks.compare.run import Comparison, pack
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
        return {"computed_tokens": 0, "moved_bytes": 2e6 * len(self.server.requests)}


async def test_a_failed_system_or_part_loses_nothing_else(server, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.compare.parts._SETTLE_SECONDS", 0)
    sizes = read_sizes("smoke", ["cold_seconds=0"])
    setup, nowhere = Setup(sizes, None, tmp_path), SimpleNamespace(url=f"{server.url}/nowhere")
    wave = [Served("bad", setup, nowhere, "raise MemoryError"), Served("good", setup, server)]
    sessions = synthetic_sessions(2, 2, 40, 20, 10, 5, think_seconds=0)
    comparison = Comparison(sizes, sessions, tmp_path, {"sizes": dict(sizes), "machine": "here"})
    await comparison.measure(wave, ["cold", "warm", "replay"], start_seconds=60)

    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results["errors"]) == ["bad: start", "good: cold"]
    assert "MemoryError" in results["errors"]["bad: start"]
    samples = results["rows"]["good"]["samples"]
    assert samples["warm_computed_tokens/900"] == [sizes.new_tokens + 1] * sizes.repeats
    assert samples["moved_mb"] == [2]
    assert "good: cold: stopped at its limit" in (tmp_path / "results.md").read_text()
    assert not any(process.family() for system in wave for process in system.processes)


@pytest.mark.parametrize(
    ("max_engines", "waves"), [(1, ["a", "b", "c", "d"]), (3, ["ac", "b", "d"]), (5, ["abc", "d"])]
)
def test_waves_hold_no_more_engines_than_fit(max_engines, waves):
    counts = {"a": 2, "b": 2, "c": 1, "d": 2}
    systems = [SimpleNamespace(name=name, num_engines=count) for name, count in counts.items()]
    assert ["".join(each.name for each in wave) for wave in pack(systems, max_engines)] == waves


def test_inter_token_time_counts_only_while_every_stream_runs():
    def stream(times):
        return Reply(0, arrivals=[(at, 1) for at in times])

    early, late = stream([0, 0.1, 0.2, *range(1, 9)]), stream([*range(2, 9), 8.1, 8.2])
    assert inter_token_seconds([early, late], 3) == pytest.approx([1, 1, 1])
    with pytest.raises(RuntimeError, match="one stream ended before another began"):
        inter_token_seconds([stream([0, 1]), stream([2, 3])], 3)


def test_a_handoff_is_what_a_system_adds_to_the_colocated_median():
    cold = {"split": [150, 160, 190], "colocated": [90, 100, 500]}
    rows = {name: {"samples": {"cold_ms/8192": ms}, "details": {}} for name, ms in cold.items()}
    table = render_table({"rows": rows, "errors": {}, "sizes": {"model": "m"}, "machine": "here"})
    assert "engine's, 8,192 cold tokens, ms | 60 (50 to 90) |  |" in table


def test_sizes_take_lists_and_refuse_unknown_names():
    assert read_sizes("gpu", ["streams=1,4"]).streams == [1, 4]
    with pytest.raises(UserError, match="--size stream:"):
        read_sizes("gpu", ["stream=4"])

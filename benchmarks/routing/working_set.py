"""Throughput as agents' sessions outgrow every tier, with admission by working set and without.

    python -m benchmarks.routing.working_set simulated [--host-bytes N]
    python -m benchmarks.routing.working_set real

One prefill and one decode worker, with no pool. Each agent plays one session after another, of 10
to 70 turns. A load of 1 is as many agents as all tiers together have bytes for.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

from baton.bench.endpoint import Endpoint, Reply
from baton.bench.workload import synthetic_sessions
from baton.simulation.cluster import ClusterSetup, SimulatedCluster
from baton.simulation.hardware import Hardware, Machine, measured_hardware
from baton.simulation.replay import SimulatedClient, replay
from cluster_api.config import Config
from cluster_api.config.host_cache import HostCacheConfig
from tests.support.cluster import Cluster

MIN_TURNS, MAX_TURNS = 10, 70
# Each load with whether the gate is on, and on a real cluster the seconds to settle and to measure.
SIMULATED_LOADS = (0.25, True), (0.35, True), (0.5, True), (1, True), (2, True), (2, False)
REAL_LOADS = (
    (0.15, True, 15, 20),
    (0.25, True, 10, 20),
    (0.5, True, 20, 20),
    (2, True, 30, 60),
    (2, False, 15, 15),
)
UNGATED = {"admission": {"session_wait_seconds": 0}}
REAL_FLAGS = (
    "--set=pool.enabled=false",
    "--set=host_cache.memory_bytes=32MiB",
    "--",
    "--max-model-len=2048",
    f"--kv-cache-memory-bytes={64 << 20}",
)


class SessionShape(NamedTuple):
    num_first_tokens: int
    num_input_tokens: int
    num_output_tokens: int
    think_seconds: float

    def count_held(self, machine: Machine) -> float:
        """Sessions of the mean length, in one worker's two tiers."""
        growth = (self.num_input_tokens + self.num_output_tokens) * (MIN_TURNS + MAX_TURNS) / 4
        rows, ranks = (self.num_first_tokens + growth) * machine.row_bytes, machine.num_ranks
        on_host = ranks * machine.host_tier_bytes / (rows + machine.state_bytes)
        return machine.capacity_bytes / (rows + machine.state_bytes / ranks) + on_host

    def count_agents(self, hardware: Hardware, load: float) -> int:
        return round(load * (self.count_held(hardware.prefill) + self.count_held(hardware.decode)))


K3, MINI = SessionShape(85_000, 400, 300, 10.0), SessionShape(1024, 8, 4, 1.0)


def show(
    load: float, is_gated: bool, computed: Sequence[int], seconds: float, **more: float
) -> None:
    """`computed` has the prompt tokens that each finished turn computed."""
    figures = {
        "turns_per_second": len(computed) / seconds,
        "computed_per_turn": sum(computed) / max(1, len(computed)),
        **more,
    }
    rounded = {name: round(value, 2) for name, value in figures.items()}
    print(json.dumps({"load": load, "gated": is_gated, **rounded}), flush=True)


def simulate(hardware: Hardware, load: float, is_gated: bool, seconds: float) -> None:
    """Agents start within a minute. The second half of the run is measured."""
    count, draw = K3.count_agents(hardware, load), random.Random(0)
    sessions = [
        synthetic_sessions(1, num_turns, 1, *K3)[0] for num_turns in range(MIN_TURNS, MAX_TURNS + 1)
    ]
    clients = [
        SimulatedClient(replace(draw.choice(sessions), start_seconds=60 * n / count), str(n))
        for n in range(count)
    ]
    clients += [
        SimulatedClient(replace(draw.choice(sessions), start_seconds=60), f"later {n}")
        for n in range(int(seconds))
    ]
    config = Config.model_validate({} if is_gated else UNGATED)
    cluster = SimulatedCluster(ClusterSetup(1, 1, hardware=hardware, config=config))
    outcomes = replay(cluster, clients, count, until=seconds)
    ended = [each for each in outcomes if seconds / 2 < each.ended_at <= seconds]
    computed = [o.num_prompt_tokens - o.num_cached_tokens for o in ended if not o.error]
    show(load, is_gated, computed, seconds / 2, agents=count, refused=len(ended) - len(computed))


async def play_agent(endpoint: Endpoint, seed: int, turns: list[tuple[int, Reply]]) -> None:
    draw = np.random.default_rng(seed)
    while True:
        prompt = draw.integers(32, 127, MINI.num_first_tokens)
        for _ in range(draw.integers(MIN_TURNS, MAX_TURNS + 1)):
            reply = await endpoint.complete(prompt.astype(np.uint32), MINI.num_output_tokens)
            turns.append((len(prompt), reply))
            prompt = np.r_[prompt, reply.token_ids, draw.integers(32, 127, MINI.num_input_tokens)]
            await asyncio.sleep(MINI.think_seconds)


async def run_real(cluster: Cluster, config_file: Path, stretch: float) -> None:
    """Agents are added to those that play already. Each load settles before it is measured."""
    hardware = measured_hardware(cluster.workers())
    workers = [psutil.Process(worker["pid"]) for worker in cluster.workers()]
    agents: list[asyncio.Task[None]] = []
    turns: list[tuple[int, Reply]] = []

    def cpu_seconds() -> float:
        return sum(sum(worker.cpu_times()[:2]) for worker in workers)

    async with Endpoint(cluster.url, cluster.model) as endpoint:
        for load, is_gated, settling, seconds in REAL_LOADS:
            if not is_gated:
                config_file.write_text(json.dumps(UNGATED))
                os.kill(cluster.launcher.process.pid, signal.SIGHUP)
            for seed in range(len(agents), MINI.count_agents(hardware, load)):
                agents.append(asyncio.create_task(play_agent(endpoint, seed, turns)))
            await asyncio.sleep(stretch * settling)
            turns.clear()
            began_at, before = time.monotonic(), cpu_seconds()
            await asyncio.sleep(stretch * seconds)
            elapsed, used = time.monotonic() - began_at, cpu_seconds() - before
            computed = [n - (reply.num_cached_tokens or 0) for n, reply in turns if not reply.error]
            more = {
                "agents": len(agents),
                "errors": len(turns) - len(computed),
                "turns_per_cpu_second": len(computed) / used,
                "held": cluster.metric("baton_held_requests"),
                "lost_so_far": cluster.metric("baton_lost_sessions_total"),
            }
            show(load, is_gated, computed, elapsed, **more)
        for agent in agents:
            agent.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("simulated", "real"))
    parser.add_argument("--stretch", type=float, default=1, help="multiplies the time at each load")
    parser.add_argument("--host-bytes", default="20GB", help="each simulated rank's host tier")
    given = parser.parse_args()
    if given.kind == "simulated":
        hardware = Hardware().with_host_tiers(HostCacheConfig(memory_bytes=given.host_bytes))
        for load, is_gated in SIMULATED_LOADS:
            simulate(hardware, load, is_gated, 3000 * given.stretch)
        return
    with tempfile.TemporaryDirectory() as name:
        (path := Path(name) / "settings.json").write_text("{}")
        with Cluster(Path(name), f"--config={path}", *REAL_FLAGS) as cluster:
            asyncio.run(run_real(cluster, path, given.stretch))


if __name__ == "__main__":
    main()

"""The simulator's first-token times beside a real CPU cluster's.

    python -m benchmarks.routing.fidelity [--url URL]

The router learns its costs from two workloads. The simulator takes those costs and predicts two
others, which then run for real.
"""

import argparse
import asyncio
import json
import random
import secrets
import tempfile
from dataclasses import replace
from pathlib import Path

from baton.bench.endpoint import Endpoint
from baton.bench.replay import TraceReplay
from baton.bench.workload import Session, WorkloadTurn, synthetic_sessions
from baton.client import GatewayClient
from baton.simulation.hardware import measured_hardware
from baton.simulation.replay import SimulatedClient
from baton.simulation.results import SimulationTargets
from baton.simulation.scenario import ClusterShape, Scenario
from cluster_api.config import Config
from cluster_api.percentiles import Percentiles
from tests.support.cluster import Cluster


def staggered(sessions: list[Session], seconds: float) -> list[Session]:
    """With equal pauses, sessions fall into step, and the median depends on whether they have."""
    draw = random.Random(0).uniform

    def vary(turn: WorkloadTurn) -> WorkloadTurn:
        return replace(turn, think_seconds=draw(0, 2) * turn.think_seconds)

    return [
        Session(each.name, tuple(map(vary, each.turns)), number * seconds)
        for number, each in enumerate(sessions)
    ]


# Sessions, turns, then shared, first, input and output tokens, and the pause between turns.
# Small and large turns, since a fit to one size is a poor guide to the others.
CALIBRATION = [
    staggered(synthetic_sessions(3, 8, 600, 1500, num_input_tokens, 12, 0.5), 1.0)
    for num_input_tokens in (300, 70)
]
WORKLOADS = {
    "light": staggered(synthetic_sessions(3, 20, 1000, 500, 100, 20, 1.0), 2.0),
    "heavy": staggered(synthetic_sessions(6, 8, 1000, 500, 400, 20, 0.5), 1.0),
}


async def play(url: str, sessions: list[Session]) -> Percentiles:
    async with Endpoint(url) as endpoint:
        await endpoint.find_model()
        replay = TraceReplay(endpoint, seed=secrets.randbits(32))
        await replay.run(sessions)
    assert not any(turn.error for turn in replay.results)
    return Percentiles.of([turn.first_token_seconds or 0.0 for turn in replay.results])


def compare(url: str) -> None:
    for sessions in CALIBRATION:
        asyncio.run(play(url, sessions))
    workers = GatewayClient(url).cluster()["workers"]
    hardware, roles = measured_hardware(workers), [worker["role"] for worker in workers]
    print(hardware.model_dump_json())
    for name, sessions in WORKLOADS.items():
        scenario = Scenario(
            list(map(SimulatedClient, sessions)), hardware, SimulationTargets(1, 1), Config()
        )
        predicted = scenario.run(ClusterShape(roles.count("prefill"), roles.count("decode")))
        simulated, real = predicted.first_token_seconds, asyncio.run(play(url, sessions))
        figures = {
            "simulated_p50": simulated.p50,
            "real_p50": real.p50,
            "error": simulated.p50 / real.p50 - 1,
            "simulated_p90": simulated.p90,
            "real_p90": real.p90,
        }
        print(
            name, json.dumps({key: round(value, 3) for key, value in figures.items()}), flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", help="an idle cluster; by default, a new `baton up`")
    if url := parser.parse_args().url:
        compare(url)
        return
    with tempfile.TemporaryDirectory() as name, Cluster(Path(name)) as cluster:
        compare(cluster.url)


if __name__ == "__main__":
    main()

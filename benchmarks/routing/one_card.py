"""Simulated: a prefill and a decode worker on one GPU, against one engine that has it alone.

python -m benchmarks.routing.one_card sessions.tar.xz
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from baton.bench.traces import load_sessions
from baton.bench.workload import Session, limit, scale_time
from baton.simulation.cluster import ClusterSetup, SimulatedCluster
from baton.simulation.hardware import Hardware, read_hardware
from baton.simulation.policies import Policy
from baton.simulation.replay import SimulatedClient, make_clients, replay
from baton.simulation.results import SimulatedOutcome, SimulationTargets
from cluster_api.config import Config
from cluster_api.config.admission import AdmissionConfig
from cluster_api.config.worker import DecodeConfig
from cluster_api.percentiles import Percentiles
from cluster_api.proto.worker_pb2 import Step
from engine_host.step_policy import Grants, StepInputs

CARD = read_hardware(Path(__file__).with_name("k3-rank-h200.yaml"))
TARGETS = SimulationTargets(first_token_seconds=2.0, inter_token_seconds=0.04)
CACHE_BYTES = HOST_BYTES = 24 << 30
EAGER_LAUNCH_SECONDS = 0.17
NUM_TURNS, NUM_DRAWS, SECONDS, STAGGER_SECONDS = 12, 5, 30.0, 6.0
LOADS, NUM_BURST_SESSIONS = (6, 10, 14), 8


class FirstComeFirstServed:
    """As vLLM's scheduler: prompts fill each step in the order of their arrival."""

    def plan(self, inputs: StepInputs) -> Grants:
        grants: Grants = {}
        room, num_blocks = inputs.max_tokens, inputs.num_free_blocks
        for prompt in inputs.prompts:
            num_blocks -= prompt.num_missing_blocks
            if room and (prompt.has_memory or num_blocks >= 0):
                grants[prompt.id] = 0 if prompt.is_pulling else min(room, prompt.max_chunk_tokens)
                room -= grants[prompt.id]
        return grants

    def observe(self, step: Step) -> None:
        pass


def vary(prefill: dict[str, float], decode: dict[str, float]) -> Hardware:
    roles = {"prefill": prefill, "decode": decode}
    machines = {name: getattr(CARD, name).model_copy(update=roles[name]) for name in roles}
    return CARD.model_copy(update=machines)


def setups() -> Iterator[tuple[str, ClusterSetup]]:
    default = ClusterSetup(1, 1, hardware=CARD)
    whole: dict[str, float] = {"capacity_bytes": CACHE_BYTES, "host_bytes": HOST_BYTES}
    whole["step_tokens"] = CARD.prefill.step_tokens
    alone = replace(default, num_prefill=0, hardware=vary({}, whole))
    # It offloads to pinned host memory, which moves 52 GB/s, and keeps no ladder of states.
    plain = whole | {"capacity_bytes": CACHE_BYTES + HOST_BYTES, "host_bytes": 0}
    plain |= {"ladder_min_tokens": 0, "launch_seconds": EAGER_LAUNCH_SECONDS}
    rival = ClusterSetup(0, 1, 0, Policy.STICKY, vary({}, plain))
    yield "one plain engine", replace(rival, make_step_policy=lambda _: FirstComeFirstServed())
    yield "--prefill 0", alone
    yield "default", default
    tcp = {"pull_byte_seconds": 5e-10}
    yield "TCP", replace(default, hardware=vary(tcp, tcp))
    for size in (4096, 8192):
        yield f"prefill steps of {size}", replace(default, hardware=vary({"step_tokens": size}, {}))
    for size in (4096, 16_384):
        yield f"decode steps of {size}", replace(default, hardware=vary({}, {"step_tokens": size}))
    for share in (0.3, 0.7):
        config = Config(decode=DecodeConfig(prefill_share=share))
        yield f"prefill_share {share}", replace(default, config=config)
    for weight in (0.1, 0.5, 1.0):
        config = Config(admission=AdmissionConfig(stream_delay_weight=weight))
        yield f"stream_delay_weight {weight}", replace(default, config=config)
    for gib in (4, 8, 12):
        split = {"capacity_bytes": gib << 30}, {"capacity_bytes": CACHE_BYTES - (gib << 30)}
        yield f"{gib} GiB to prefill", replace(default, hardware=vary(*split))


def play(setup: ClusterSetup, sessions: Sequence[Session], is_warm: bool) -> list[SimulatedOutcome]:
    """The turns that end in time. A warm session's first turn is played beforehand."""
    cluster = SimulatedCluster(setup)
    if is_warm:
        replay(cluster, make_clients(limit(sessions, 1), len(sessions), 0), concurrency=2)
        sessions = [Session(session.name, session.turns[1:]) for session in sessions]
    clients: list[SimulatedClient] = make_clients(
        sessions, len(sessions), STAGGER_SECONDS * is_warm
    )
    end = cluster.clock.now + SECONDS
    return [turn for turn in replay(cluster, clients, until=end) if turn.ended_at <= end]


def main(trace: str) -> None:
    context = CARD.decode.max_tokens
    whole = [s for s in limit(load_sessions(trace), NUM_TURNS) if len(s.turns) > 1]
    fitting = [s for s in whole if limit([s], max_tokens=context) == [s]]
    sessions = scale_time([replace(s, start_seconds=0.0) for s in fitting], 0.5, 6.0)
    cases = [*((load, True) for load in LOADS), (NUM_BURST_SESSIONS, False)]
    print(f"Turns finished / within targets / first-token p90, over {NUM_DRAWS} draws of sessions")
    print(f"{'':26}", *(f"{n:>10} {'warm' if is_warm else 'cold'}  " for n, is_warm in cases))
    for name, setup in setups():
        cells = []
        for load, is_warm in cases:
            draws = (sessions[draw::NUM_DRAWS][:load] for draw in range(NUM_DRAWS))
            turns = [turn for draw in draws for turn in play(setup, draw, is_warm)]
            p90 = Percentiles.of([turn.first_token_seconds for turn in turns]).p90
            cells.append(f"{len(turns):4} /{sum(map(TARGETS.are_met, turns)):4} /{p90:5.1f}")
        print(f"{name:26}", *(f"{cell:17}" for cell in cells), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Traffic, hardware and targets: everything about a simulation but the cluster's shape."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from baton.bench import workload
from baton.bench.traces import SYNTHETIC, load_sessions
from baton.bench.workload import Session
from baton.client import GatewayClient
from baton.simulation.cluster import ClusterSetup, SimulatedCluster
from baton.simulation.hardware import Hardware, measured_hardware, read_hardware
from baton.simulation.policies import Policy
from baton.simulation.replay import SimulatedClient, make_clients, replay
from baton.simulation.results import (
    SimulatedOutcome,
    SimulationSummary,
    SimulationTargets,
    summarise,
)
from cluster_api.config import Config
from cluster_api.errors import UserError

_SYNTHETIC_SESSIONS = 32


@dataclass(frozen=True)
class ClusterShape:
    num_prefill: int
    num_decode: int
    pool_bytes: int = 0

    @property
    def num_workers(self) -> int:
        return self.num_prefill + self.num_decode

    def __str__(self) -> str:
        if self.num_prefill:
            return f"{self.num_prefill} prefill + {self.num_decode} decode"
        return f"{self.num_decode} colocated"


@dataclass(frozen=True)
class Scenario:
    clients: Sequence[SimulatedClient]
    hardware: Hardware
    targets: SimulationTargets
    config: Config
    concurrency: int | None = None

    @property
    def num_requests(self) -> int:
        return sum(len(client.session.turns) for client in self.clients)

    def describe(self) -> dict[str, object]:
        return {
            "simulated": True,
            "num_sessions": len(self.clients),
            "targets": self.targets._asdict(),
            "hardware": self.hardware.model_dump(),
        }

    def run(
        self,
        shape: ClusterShape,
        policy: Policy = Policy.BATON,
        on_request: Callable[[], None] = lambda: None,
    ) -> SimulationSummary:
        sizes = shape.num_prefill, shape.num_decode, shape.pool_bytes
        cluster = SimulatedCluster(ClusterSetup(*sizes, policy, self.hardware, self.config))
        outcomes = replay(cluster, self.clients, self.concurrency, on_request)
        return summarise(outcomes, self.targets, sum(map(self._is_incurable, outcomes)))

    def count_gpus(self, shape: ClusterShape) -> int:
        prefill, decode = self.hardware.prefill, self.hardware.decode
        return shape.num_prefill * prefill.num_ranks + shape.num_decode * decode.num_ranks

    def _is_incurable(self, outcome: SimulatedOutcome) -> bool:
        start, end = outcome.num_ideal_cached_tokens, outcome.num_prompt_tokens
        machines, speed = (self.hardware.prefill, self.hardware.decode), self.hardware.decode.speed
        prefill = min(each.speed.prefill_seconds(start, end, each.step_tokens) for each in machines)
        gap = (speed.step + speed.stream_seconds(1, end)) * (outcome.num_output_tokens > 1)
        is_late = prefill + self.hardware.frontend_seconds > self.targets.first_token_seconds
        return is_late or gap > self.targets.inter_token_seconds

    def run_in_view(self, shape: ClusterShape, policy: Policy = Policy.BATON) -> SimulationSummary:
        """With a progress bar, if standard error is a terminal."""
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(f"{shape}, {policy}", total=self.num_requests)
            return self.run(shape, policy, lambda: bar.advance(task))


def choose_hardware(path: Path | None, cluster: GatewayClient | None) -> Hardware:
    if path and cluster:
        raise UserError("give --hardware or --url, not both")
    if cluster:
        return measured_hardware(cluster.cluster()["workers"])
    return read_hardware(path) if path else Hardware()


def read_sessions(
    trace: str, scale: float, count: int | None, num_turns: int | None, block_tokens: int
) -> list[Session]:
    count = count or (_SYNTHETIC_SESSIONS if trace == SYNTHETIC else None)
    return workload.limit(load_sessions(trace, scale, count, block_tokens), num_turns)


def fit_clients(
    sessions: Sequence[Session], count: int | None, ramp_seconds: float, hardware: Hardware
) -> list[SimulatedClient]:
    """A session ends before the first turn that outgrows the workers' context."""
    context = min(hardware.prefill.context_tokens, hardware.decode.context_tokens)
    fitting = workload.limit(sessions, max_tokens=context)
    if not fitting:
        raise UserError(f"no request fits a context of {context} tokens; --scale shortens them")
    if num_cut := sum(len(s.turns) for s in sessions) - sum(len(s.turns) for s in fitting):
        Console(stderr=True).print(f"Left out {num_cut} turns: the context is {context} tokens.")
    has_start_times = any(session.start_seconds for session in fitting)
    count = count if count and count > len(sessions) else len(fitting)
    return make_clients(fitting, count, 0.0 if has_start_times else ramp_seconds)

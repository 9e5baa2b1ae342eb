"""One node's share of a data-parallel group: a worker for each rank, all living or none."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial

from baton.launch.preflight import check_port
from baton.launch.topology import Topology
from cluster_api.config import Config
from cluster_api.errors import UserError
from cluster_api.exits import PARENT_VARIABLE
from k3_cpu.plugin import count_gpus

_BATON = (sys.executable, "-P", "-m", "baton")
_TICK_SECONDS = 0.1
_STOP_SECONDS = 5.0
_NAME_SECONDS = 60.0

GpuChoice = tuple[dict[str, str], list[str]]
"""A rank's environment and vLLM flags."""


def run_ranks(
    command: Sequence[str], config: Config, topology: Topology, flags: Sequence[str]
) -> None:
    """`command` is this process's role and options. Ranks take consecutive ports from its own."""
    if topology.node_rank == 0:
        _await_own_address(_leader(config, topology))
    shares = gpus_of_ranks(topology, visible_gpus())
    ranks = [
        subprocess.Popen(
            [*_BATON, *command, *arguments, *own],
            env={**os.environ, **environment, PARENT_VARIABLE: str(os.getpid())},
            start_new_session=True,
        )
        for arguments, (environment, own) in zip(
            rank_arguments(config, command[0], topology, flags), shares, strict=True
        )
    ]
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, partial(_pass_on, ranks))
    while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
        time.sleep(_TICK_SECONDS)
    failed = [(n, rank.returncode) for n, rank in enumerate(ranks) if rank.returncode]
    _stop(ranks)
    if failed:
        index, status = failed[0]
        rank = topology.local_engines[index]
        raise SystemExit(f"data-parallel rank {rank} exited with status {status}")


def rank_arguments(
    config: Config, role: str, topology: Topology, flags: Sequence[str]
) -> list[list[str]]:
    worker, leader = config.worker, _leader(config, topology)
    return [
        [
            f"--name={worker.name or role}-r{rank}",
            f"--port={worker.port + index}",
            f"--metrics-port={worker.metrics_port and worker.metrics_port + index}",
            "--",
            *flags,
            # Each engine lies within one node.
            "--nnodes=1",
            "--node-rank=0",
            f"--data-parallel-rank={rank}",
            f"--data-parallel-address={leader}",
        ]
        for index, rank in enumerate(topology.local_engines)
    ]


def gpus_of_ranks(topology: Topology, gpus: Sequence[str]) -> list[GpuChoice]:
    """For each of this node's ranks. It divides the operator's own --device-ids, if any."""
    each, count = topology.ranks_per_engine, len(topology.local_engines)
    if not gpus:
        return [({}, [])] * count
    usable = topology.device_ids.split(",") if topology.device_ids else gpus
    if len(usable) < each * count:
        raise UserError(f"this node's ranks need {each * count} GPUs, and it has {len(usable)}")
    shares = [usable[index * each : (index + 1) * each] for index in range(count)]
    if topology.device_ids:
        return [({}, [f"--device-ids={','.join(own)}"]) for own in shares]
    return [choose_gpus(own, gpus) for own in shares]


def choose_gpus(own: Sequence[str], of_node: Sequence[str]) -> GpuChoice:
    """A rank sees its peers' GPUs too: expert-parallel kernels map each other's memory."""
    visible = list(dict.fromkeys(of_node))  # `baton up` repeats a GPU that ranks must share
    indices = ",".join(str(visible.index(gpu)) for gpu in own)
    return {"CUDA_VISIBLE_DEVICES": ",".join(visible)}, [f"--device-ids={indices}"]


def visible_gpus() -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and count_gpus():
        return visible.split(",")
    return [str(index) for index in range(count_gpus())]


def _leader(config: Config, topology: Topology) -> str:
    return topology.data_parallel_address or topology.master_addr or config.reachable_host


def _await_own_address(host: str) -> None:
    """A new pod's name takes a while to resolve, or still resolves to the pod before it."""
    deadline = time.monotonic() + _NAME_SECONDS
    while True:
        try:
            return check_port(host, 0)
        except UserError:
            if time.monotonic() > deadline:
                raise UserError(f"node 0 must be at {host}, which is not this machine") from None
        time.sleep(1)


def _pass_on(ranks: "list[subprocess.Popen[bytes]]", number: int, _: object = None) -> None:
    for rank in ranks:
        rank.send_signal(number)


def _stop(ranks: "list[subprocess.Popen[bytes]]") -> None:
    _pass_on(ranks, signal.SIGINT)
    deadline = time.monotonic() + _STOP_SECONDS
    while any(rank.poll() is None for rank in ranks) and time.monotonic() < deadline:
        time.sleep(_TICK_SECONDS)
    _pass_on(ranks, signal.SIGKILL)

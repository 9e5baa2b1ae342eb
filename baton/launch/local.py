"""A whole cluster as processes on this machine."""

import os
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

from baton.client import GatewayClient
from baton.launch.gpus import are_peers
from baton.launch.ports import free_span
from baton.launch.process import ChildProcess, stop_all
from baton.launch.ranks import visible_gpus
from baton.launch.supervisor import require_running, restart_exited
from baton.launch.topology import Topology, read_topology, worker_flags
from cluster_api.channels import join_address
from cluster_api.config import Config
from cluster_api.errors import UserError

_CONFIG_NAME, _SPARE_CONFIG_NAME = "config.json", "baton-children.json"
_GPU_SHARE = 0.85


class LocalLauncher:
    """Owns every process of the cluster. Call it from the main thread, and end with `stop`."""

    def __init__(self, config: Config, flags: Sequence[str], folder: Path) -> None:
        self.config, self.children = config, plan_children(config, flags, folder)
        self.num_engines = sum(t.data_parallel_size for _, t in _workers(config, flags))

    def start(self) -> list[str]:
        for child in self.children:
            child.start()
        return [child.name for child in self.children]

    def watch_start(self) -> Iterator[str]:
        require_running(self.children)
        yield from ()

    def repair(self, client: GatewayClient) -> Iterator[str]:
        return restart_exited(self.children)

    def stop(self) -> None:
        stop_all(self.children)


def plan_children(config: Config, vllm_flags: Sequence[str], folder: Path) -> list[ChildProcess]:
    """The processes, not yet started. Their configuration and logs go in `folder`."""
    config, children = plan_store(_with_best_transport(config), folder, config.host)
    workers, addresses = _workers(config, vllm_flags), []
    taken = {config.port, config.router_port, *range(config.pool.port, config.pool.port + 3)}
    num_ranks = [t.ranks_per_engine * t.data_parallel_size for _, t in workers]
    shares, config = _share_devices(num_ranks), _with_rank_count(config, sum(num_ranks))
    for index, ((role, topology), (environment, share)) in enumerate(
        zip(workers, shares, strict=True)
    ):
        name = f"{role}-{[role for role, _ in workers[:index]].count(role)}"
        given = worker_flags(config, role, vllm_flags)
        if any(flag.startswith("--gpu-memory-utilization") for flag in given):
            share = []
        *ports, rendezvous = span = free_span(config.host, topology.data_parallel_size + 1, taken)
        taken.update(span)
        addresses += [f"--worker={join_address(config.reachable_host, port)}" for port in ports]
        group = [f"--data-parallel-rpc-port={rendezvous}"] if topology.is_group else []
        own = f"--port={ports[0]}", f"--name={name}", "--metrics-port=0"
        children.append(_child(folder, name, role, *own, "--", *share, *group, *vllm_flags))
        children[-1].environment = environment
    return children + plan_services(config, vllm_flags, folder, *addresses)


def plan_store(config: Config, folder: Path, host: str) -> tuple[Config, list[ChildProcess]]:
    """A store on `host` if the cluster needs its own, and a configuration that names it."""
    if not config.pool.enabled or config.pool.address is not None:
        return config, []
    port = free_span(host, 3, {config.port, config.router_port})[0]
    reachable = config.model_copy(update={"host": host}).reachable_host
    pool = config.pool.model_copy(update={"port": port, "address": join_address(reachable, port)})
    store = _child(folder, "store", "store", f"--host={host}")
    return config.model_copy(update={"pool": pool}), [store]


def plan_services(
    config: Config, vllm_flags: Sequence[str], folder: Path, *router_arguments: str
) -> list[ChildProcess]:
    """The router and the gateway. Also writes the configuration that every child reads."""
    write_config(config, folder)
    return [
        _child(folder, "router", "router", *router_arguments),
        _child(folder, "gateway", "gateway", "--", *vllm_flags),
    ]


def keep_users_config(file: Path | None, folder: Path) -> None:
    """Call before planning, in case the user's own file is where the children's would go."""
    if file and file.resolve() == (folder / _CONFIG_NAME).resolve():
        (folder / _SPARE_CONFIG_NAME).touch(mode=0o600)


def children_config(folder: Path) -> Path:
    spare = folder / _SPARE_CONFIG_NAME
    return spare if spare.exists() else folder / _CONFIG_NAME


def write_config(config: Config, folder: Path) -> None:
    """In one step, since a child may be starting. Raises UserError."""
    path = children_config(folder)
    draft = path.with_name(f"{path.name}.new")
    try:
        draft.touch(mode=0o600)
        draft.write_text(config.dump_with_secrets())
        draft.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def _with_best_transport(config: Config) -> Config:
    """The same-host GPU transport, unless one was chosen or workers elsewhere may join."""
    is_open = config.router.workers or config.discovery.services or config.discovery.file
    if "protocol" in config.transfer.model_fields_set or is_open or not are_peers(visible_gpus()):
        return config
    transfer = config.transfer.model_copy(update={"protocol": "nvlink_intra"})
    return config.model_copy(update={"transfer": transfer})


def _with_rank_count(config: Config, num_ranks: int) -> Config:
    count = config.host_cache.ranks_per_machine or num_ranks or None
    host_cache = config.host_cache.model_copy(update={"ranks_per_machine": count})
    return config.model_copy(update={"host_cache": host_cache})


def _child(folder: Path, name: str, command: str, *arguments: str) -> ChildProcess:
    settings = f"--config={children_config(folder)}"
    return ChildProcess(name, [command, settings, *arguments], folder / f"{name}.log")


def _workers(config: Config, vllm_flags: Sequence[str]) -> list[tuple[str, Topology]]:
    roles = ["prefill"] * config.prefill.count + ["decode"] * config.decode.count
    workers = [(role, read_topology(worker_flags(config, role, vllm_flags))) for role in roles]
    if any(one.nnodes > 1 or one.data_parallel_rank is not None for _, one in workers):
        raise UserError("`baton up` starts every rank: leave out --nnodes and --data-parallel-rank")
    return workers


def _share_devices(num_ranks: list[int]) -> list[tuple[dict[str, str], list[str]]]:
    """Each worker's environment and flags: its own GPUs if there are enough, or else a share."""
    gpus, total = visible_gpus(), sum(num_ranks)
    if not gpus:
        threads = str(max(1, len(os.sched_getaffinity(0)) // total))
        environment = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", threads)}
        return [(dict(environment), []) for _ in num_ranks]
    order, sharers = cycle(gpus), -(-total // len(gpus))
    flags = [f"--gpu-memory-utilization={_GPU_SHARE / sharers:.3f}"] if sharers > 1 else []
    return [({"CUDA_VISIBLE_DEVICES": ",".join(islice(order, n))}, flags) for n in num_ranks]

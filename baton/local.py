"""A whole cluster as processes on this machine."""

import argparse
import os
import random
import socket
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import cycle, islice
from pathlib import Path

from baton.supervisor import Child
from cluster_api.channels import join_address
from cluster_api.config import Config
from k3_cpu.plugin import count_gpus

_GPU_SHARE = 0.85


def plan_children(config: Config, vllm_flags: Sequence[str], folder: Path) -> list[Child]:
    """The processes, not yet started. Their configuration and logs go in `folder`."""
    has_own_store = config.pool.enabled and config.pool.address is None
    if has_own_store:
        config = _with_own_store(config)
    path = folder / "config.json"
    path.touch(mode=0o600)
    path.write_text(config.dump_with_secrets())
    roles = ["prefill"] * config.prefill.count + ["decode"] * config.decode.count
    taken = {config.port, config.router_port, config.pool.port, config.pool.port + 1}
    ports = free_ports(config.host, len(roles), avoid=taken)

    def child(name: str, *arguments: str, environment: dict[str, str] | None = None) -> Child:
        command = [arguments[0], f"--config={path}", *arguments[1:]]
        return Child(name, command, folder / f"{name}.log", environment or {})

    children = [child("store", "store")] if has_own_store else []
    shares = _share_devices([_num_ranks(config, role, vllm_flags) for role in roles])
    for index, (role, port, (environment, share)) in enumerate(
        zip(roles, ports, shares, strict=True)
    ):
        name = f"{role}-{roles[:index].count(role)}"
        given = [*config.vllm_args, *getattr(config, role).vllm_args, *vllm_flags]
        if any(flag.startswith("--gpu-memory-utilization") for flag in given):
            share = []
        own = f"--port={port}", f"--name={name}", "--metrics-port=0"
        children.append(child(name, role, *own, "--", *share, *vllm_flags, environment=environment))
    workers = [f"--worker={join_address(config.reachable_host, port)}" for port in ports]
    children.append(child("router", "router", *workers))
    children.append(child("gateway", "gateway", "--", *vllm_flags))
    return children


def free_ports(host: str, count: int, avoid: set[int] | None = None) -> list[int]:
    """Below the range from which the kernel picks, so that none is taken while a model loads."""
    family, ports = socket.AF_INET6 if ":" in host else socket.AF_INET, list[int]()
    with ExitStack() as held:
        while len(ports) < count:
            port = random.randrange(20000, 32000)
            with suppress(OSError):
                if port not in (avoid or ()):
                    held.enter_context(socket.create_server((host, port), family=family))
                    ports.append(port)
    return ports


def _with_own_store(config: Config) -> Config:
    """The store takes two ports in a row."""
    family, taken = socket.AF_INET6 if ":" in config.host else socket.AF_INET, {config.port}
    taken |= {config.router_port, config.port - 1, config.router_port - 1}
    while True:
        (port,) = free_ports(config.host, 1, avoid=taken)
        with suppress(OSError), socket.create_server((config.host, port + 1), family=family):
            own = {"port": port, "address": join_address(config.reachable_host, port)}
            return config.model_copy(update={"pool": config.pool.model_copy(update=own)})


def _num_ranks(config: Config, role: str, vllm_flags: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--tensor-parallel-size", "-tp", type=int, default=1)
    flags = [*config.vllm_args, *getattr(config, role).vllm_args, *vllm_flags]
    return int(parser.parse_known_args(flags)[0].tensor_parallel_size)


def _share_devices(num_ranks: list[int]) -> list[tuple[dict[str, str], list[str]]]:
    """Each worker's environment and flags: its own GPUs if there are enough, or else a share."""
    num_gpus, total = count_gpus(), sum(num_ranks)
    if not num_gpus:
        threads = str(max(1, len(os.sched_getaffinity(0)) // total))
        return [({"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", threads)}, [])] * len(
            num_ranks
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",") if visible else [str(index) for index in range(num_gpus)]
    order, sharers = cycle(gpus), -(-total // len(gpus))
    flags = [f"--gpu-memory-utilization={_GPU_SHARE / sharers:.3f}"] if sharers > 1 else []
    return [({"CUDA_VISIBLE_DEVICES": ",".join(islice(order, n))}, flags) for n in num_ranks]

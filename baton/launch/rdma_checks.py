"""What `baton doctor` checks when transfers use RDMA. Each failure says how to mend it."""

import os
import re
import resource
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from cluster_api.config import Config
from cluster_api.errors import UserError
from kv_transfer.mooncake import rdma

_CAP_IPC_LOCK = 14
_PROBE_SECONDS = 300


def check_devices(config: Config) -> str:
    return _sound_devices(config, lambda device: device.access_problem, "can be opened")


def check_ports(config: Config) -> str:
    return _sound_devices(config, lambda device: device.port_problem, "active")


def check_gids(config: Config) -> str:
    return _sound_devices(config, lambda device: device.gid_problem, "with a GID")


def check_locked_memory(config: Config) -> str:
    """Registered memory is locked, and whole caches are registered, once for each device."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY or _has_capability(_CAP_IPC_LOCK):
        return "locked memory has no limit"
    raise UserError(
        f"only {limit >> 10} KiB can be locked: run `ulimit -l unlimited`, set "
        "LimitMEMLOCK=infinity in a systemd unit, or give the container the IPC_LOCK capability"
    )


def check_registration(config: Config) -> str:
    """In another process: a native library that fails can take its process down."""
    rdma.usable_devices(config.transfer.devices)
    command = [sys.executable, "-P", "-m", "kv_transfer.worker.probe", config.reachable_host]
    try:
        probe = subprocess.run(
            [*command, config.transfer.model_dump_json()],
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise UserError(f"a test read did not end in {_PROBE_SECONDS} s: see `dmesg`") from None
    said = _last_line(probe.stdout.splitlines())
    if probe.returncode == 0:
        return said
    problem = said or f"Mooncake crashed ({_last_line(probe.stderr.splitlines())})"
    raise UserError(problem + (f"; {_gpu_advice()}" if problem.startswith("cuda") else ""))


def _gpu_advice() -> str:
    if rdma.has_peer_memory_module():
        return "nvidia-peermem is loaded, so turn off PCIe ACS, and set the IOMMU to pass-through"
    if os.environ.get("WITH_NVIDIA_PEERMEM", "0") != "0":
        return "run `modprobe nvidia-peermem` on the host, or unset WITH_NVIDIA_PEERMEM"
    return (
        "run `modprobe nvidia-peermem` on the host, or install NVIDIA's open kernel driver, "
        "which DMA-BUF needs"
    )


def _sound_devices(config: Config, problem_of: Callable[[rdma.RdmaDevice], str], state: str) -> str:
    """A device that `transfer.devices` names must be sound. If it names none, one is enough."""
    problems = {each.name: problem_of(each) for each in rdma.find_devices(config.transfer.devices)}
    sound = [name for name, problem in problems.items() if not problem]
    trouble = "; ".join(filter(None, problems.values()))
    if trouble and (config.transfer.devices or not sound):
        raise UserError(trouble)
    return f"{state}: {', '.join(sound)}" + (f" (left out: {trouble})" if trouble else "")


def _has_capability(number: int) -> bool:
    mask = re.search(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return bool(mask and int(mask[1], 16) >> number & 1)


def _last_line(lines: Iterable[str]) -> str:
    return ["", *filter(None, lines)][-1]


RDMA_CHECKS: dict[str, Callable[[Config], str]] = {
    "rdma": check_devices,
    "link": check_ports,
    "gids": check_gids,
    "memlock": check_locked_memory,
    "register": check_registration,
}

"""Checks that cost a moment, so that a start which cannot work fails in one line."""

import socket
import subprocess
import sys
from pathlib import Path

import psutil

from baton.launch.model_checks import missing_on_cpu, unknown_cache_kind
from baton.models import ModelFiles, read_fields
from cluster_api.config import Config
from cluster_api.errors import UserError
from cluster_api.machine import memory_limit_bytes
from k3_cpu.plugin import has_gpu
from kv_transfer.mooncake.rdma import usable_devices

_VLLM_PROCESS_BYTES = 1 << 30
_CPU_CACHE_BYTES = 1 << 29  # of the default gigabyte, which is touched only as it fills
_MOONCAKE_PROBE = """
from cluster_api.errors import UserError
from kv_transfer.mooncake.native import import_mooncake
try:
    import_mooncake("engine")
except UserError as error:
    raise SystemExit(str(error))
"""


def check_port(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = (error.strerror or str(error)).split(" (")[0].lower()
        raise UserError(f"cannot listen on {host} port {port}: {reason}") from None


def check_mooncake() -> None:
    """In another process: a failed import of a native library can take its process down."""
    probe = subprocess.run([sys.executable, "-c", _MOONCAKE_PROBE], capture_output=True, text=True)
    if probe.returncode != 0:
        lines = probe.stderr.strip().splitlines()
        raise UserError(lines[-1] if lines else "Mooncake crashed while loading")


def check_rdma(config: Config) -> None:
    if config.transfer.protocol == "rdma":
        usable_devices(config.transfer.devices)


def check_device(config: Config, folder: Path) -> None:
    if not has_gpu() and (missing := missing_on_cpu(read_fields(folder, config.model))):
        raise UserError(f"{config.model} needs a GPU: a CPU cannot run {missing}")


def check_cache_kinds(config: Config, folder: Path) -> None:
    if kind := unknown_cache_kind(read_fields(folder, config.model)):
        raise UserError(f"unknown cache kind in {config.model}: Baton cannot move {kind}")


def check_memory(config: Config, model: ModelFiles) -> None:
    check_device(config, model.folder)
    num_workers = config.prefill.count + config.decode.count
    # On a CPU, weights are widened from 16 bits to 32.
    each = _VLLM_PROCESS_BYTES + (0 if has_gpu() else 2 * model.weight_bytes + _CPU_CACHE_BYTES)
    needed, available = _VLLM_PROCESS_BYTES + num_workers * each, available_memory_bytes()
    if needed > available:
        raise UserError(
            f"too little memory: {num_workers} workers of {config.model} need about "
            f"{needed / 1e9:.1f} GB, and {available / 1e9:.1f} GB is available"
        )


def available_memory_bytes() -> int:
    """The machine's, or less if a container's limit is lower."""
    available = psutil.virtual_memory().available
    return min(available, memory_limit_bytes() or available)

"""What NVML says of the links between this machine's GPUs."""

import os
from collections.abc import Sequence
from itertools import permutations

import pynvml as nvml

from k3_cpu.plugin import count_amd_gpus

_ALLOCATOR = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"


def are_peers(gpus: Sequence[str]) -> bool:
    """Whether workers on these GPUs, named by index or UUID, can map each other's caches."""
    # Memory in expandable segments cannot be exported.
    if not gpus or any("expandable_segments:True" in os.getenv(name, "") for name in _ALLOCATOR):
        return False
    if count_amd_gpus():
        return False
    if len(gpus) == 1:
        return not gpus[0].startswith("MIG-")
    try:
        nvml.nvmlInit()
        handles = [
            nvml.nvmlDeviceGetHandleByIndex(int(gpu))
            if gpu.isdigit()
            else nvml.nvmlDeviceGetHandleByUUID(gpu)
            for gpu in gpus
        ]
        return all(
            nvml.nvmlDeviceGetP2PStatus(*pair, nvml.NVML_P2P_CAPS_INDEX_NVLINK)
            == nvml.NVML_P2P_STATUS_OK
            for pair in permutations(handles, 2)
        )
    except nvml.NVMLError:
        return False

"""vLLM's entry points. Both do nothing where a GPU is usable."""

import ctypes
import importlib
import os
from functools import cache


def has_gpu() -> bool:
    return count_gpus() > 0


@cache
def count_gpus() -> int:
    """None if they are hidden. Asking CUDA or HIP itself would break forked children."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    return _count_nvidia_gpus() or count_amd_gpus()


@cache
def count_amd_gpus() -> int:
    """By the library through which vLLM picks its ROCm platform. Its ROCm build brings it."""
    if os.environ.get("HIP_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    try:
        amdsmi = importlib.import_module("amdsmi")
        amdsmi.amdsmi_init()
        try:
            return len(amdsmi.amdsmi_get_processor_handles())
        finally:
            amdsmi.amdsmi_shut_down()
    except Exception:  # no module, or its own error where there is no driver
        return 0


def _count_nvidia_gpus() -> int:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return 0
    if nvml.nvmlInit_v2() != 0:
        return 0
    count = ctypes.c_uint()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    nvml.nvmlShutdown()
    return count.value


def select_platform() -> str | None:
    return None if has_gpu() else "k3_cpu.runtime.platform.TorchCpuPlatform"


def register_model() -> None:
    if has_gpu():
        return
    from vllm import ModelRegistry

    from k3_cpu.model.causal_lm import K3ForCausalLM
    from k3_cpu.runtime.platform import allow_context_parallelism

    allow_context_parallelism()
    # The class, not its name: vLLM would inspect a name in a subprocess, at every first start.
    ModelRegistry.register_model("KimiLinearForCausalLM", K3ForCausalLM)

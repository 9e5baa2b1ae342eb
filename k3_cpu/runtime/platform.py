"""A CPU platform that needs no compiled vLLM kernel."""

import os
from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform

if TYPE_CHECKING:
    from vllm.config import VllmConfig

DEFAULT_CACHE_BYTES = 1 << 30


def allow_context_parallelism() -> None:
    """vLLM refuses it for its CPU runner, and has no hook for a platform that brings it."""
    from vllm.config import VllmConfig

    unsupported = VllmConfig._get_standalone_cpu_model_runner_unsupported_features
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda config: [
        feature for feature in unsupported(config) if feature != "decode context parallelism"
    ]


class TorchCpuPlatform(CpuPlatform):
    # vLLM's Ray executor places ranks only by a device. Ray's GPUs may be merely declared.
    ray_device_key = "GPU"

    @classmethod
    def import_kernels(cls) -> None:
        from k3_cpu.runtime.operators import install_operators

        install_operators()

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """No Triton kernel runs here."""

    @classmethod
    def get_attn_backend_cls(cls, *args: Any, **kwargs: Any) -> str:
        return "k3_cpu.runtime.attention.PagedAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        if vllm_config.speculative_config is not None:
            raise ValueError("speculative decoding needs a GPU: vLLM's CPU runner has none")
        is_spread = vllm_config.parallel_config.decode_context_parallel_size > 1
        if is_spread and not vllm_config.model_config.is_deepseek_mla:
            raise ValueError("on a CPU, only K3 has decode context parallelism")
        compilation = vllm_config.compilation_config
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.cudagraph_capture_sizes = []
        compilation.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "k3_cpu.runtime.worker.TorchCpuWorker"
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = DEFAULT_CACHE_BYTES
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        # Binding is for a whole socket per rank; here several workers share a few cores.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")

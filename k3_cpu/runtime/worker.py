"""vLLM's CPU worker, with the torch settings that this platform needs."""

import torch
from vllm.v1.worker.cpu_worker import CPUWorker


class TorchCpuWorker(CPUWorker):
    def init_device(self) -> None:
        # Decayed KDA terms underflow, and denormal arithmetic is many times slower.
        torch.set_flush_denormal(True)
        # vLLM's Mooncake connectors, our baseline, ask for it; torch raises without a GPU.
        torch.accelerator.current_device_index = lambda: 0
        # The sampler's compiled helpers would take 20 s and a C++ compiler at their first use.
        torch.compiler.set_stance("force_eager")
        super().init_device()

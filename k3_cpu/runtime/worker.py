"""vLLM's CPU worker, with the torch settings that this platform needs."""

from typing import Any

import torch
from vllm.v1.worker.cpu_worker import CPUWorker

from cluster_api.state_writes import ANY_STATES, state_writes_of
from k3_cpu.runtime.batch import STATE_WRITES, block_tokens


class TorchCpuWorker(CPUWorker):
    write_ability = ANY_STATES

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # The ids of Ray's declared GPUs, which vLLM would take for NUMA nodes.
        vllm_config.parallel_config.assigned_physical_gpu_ids = None
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        # Decayed KDA terms underflow, and denormal arithmetic is many times slower.
        torch.set_flush_denormal(True)
        # vLLM's Mooncake connectors, our baseline, ask for it; torch raises without a GPU.
        torch.accelerator.current_device_index = lambda: 0
        # The sampler's compiled helpers would take 20 s and a C++ compiler at their first use.
        torch.compiler.set_stance("force_eager")
        super().init_device()

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().load_model(*args, **kwargs)
        except AttributeError as error:
            if not str(error).startswith("'_OpNamespace'"):
                raise
            missing = f"vLLM's kernel {str(error).split()[-1]}"
            raise ValueError(f"this model needs a GPU: a CPU cannot run {missing}") from None

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        super().initialize_from_config(kv_cache_config)
        # vLLM's CPU runner maps slots as if one rank held every row of a block.
        self.model_runner.block_tables.block_sizes = [
            block_tokens(group, self.vllm_config) for group in kv_cache_config.kv_cache_groups
        ]

    def execute_model(self, scheduler_output: Any) -> Any:
        writes: dict[int, dict[int, int]] = {}
        for write in state_writes_of(scheduler_output):
            for source, target in zip(write.sources, write.targets, strict=True):
                writes.setdefault(source, {})[write.offset] = target
        STATE_WRITES.set(writes)
        return super().execute_model(scheduler_output)

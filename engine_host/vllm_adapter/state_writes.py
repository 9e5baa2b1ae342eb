"""Has FlashKDA write the state that Baton asks for, in place of the one vLLM's cache would."""

from typing import Any

import torch
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from cluster_api.state_writes import FLASH_KDA_STATES, StateWrite, WriteAbility, state_writes_of


class StateWritingRunner(GPUModelRunner):
    """vLLM's GPU model runner. It owns the step's state writes, on the model's thread.

    It says that it can write states only if every recurrent layer runs FlashKDA.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.write_ability = WriteAbility()
        self.state_writes: dict[int, StateWrite] = {}
        """By the request's row in the step."""

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        layers = self.vllm_config.compilation_config.static_forward_context
        recurrent = [
            (index, builder, group.layer_names)
            for index, groups in enumerate(self.attn_groups)
            for group in groups
            for builder in group.metadata_builders
            if hasattr(builder, "checkpoint_builder")
        ]
        names = [name for _, _, names in recurrent for name in names]
        if {getattr(layers[name], "kda_prefill_backend", "") for name in names} != {"flashkda"}:
            return
        for index, builder, _ in recurrent:
            builder.checkpoint_builder = _CheckpointBuilder(self, index)
        self.write_ability = FLASH_KDA_STATES

    def gather_batch_req_state(self, scheduler_output: Any, dummy_run: bool) -> Any:
        state, uniform_count = super().gather_batch_req_state(scheduler_output, dummy_run)
        writes = state_writes_of(scheduler_output) if state else ()
        self.state_writes = {state.req_ids.index(write.request_id): write for write in writes}
        return state, uniform_count


class _CheckpointBuilder:
    """Stands in for vLLM's `MambaPrefillCheckpointBuilder` of one cache group."""

    def __init__(self, runner: StateWritingRunner, group: int) -> None:
        self._runner, self._group = runner, group

    def build(self, metadata: Any, rows: list[int]) -> MambaPrefillCheckpointMetadata | None:
        writes = [self._runner.state_writes.get(row) for row in rows]
        if not any(writes):
            return None
        offsets = [write.offset if write else 0 for write in writes]
        targets = [write.targets[self._group] if write else 0 for write in writes]
        device = metadata.query_start_loc.device
        return MambaPrefillCheckpointMetadata(
            async_tensor_h2d(offsets, dtype=torch.int32, device=device),
            async_tensor_h2d(targets, dtype=torch.int32, device=device),
            offsets=offsets,
        )

"""vLLM's GPU worker and model runner, replaying our graphs for the steps that fit one."""

import logging
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.compilation.cudagraph_pool import capture_pool
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import get_tp_group, graph_capture
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

from cluster_api.state_writes import WriteAbility
from engine_host.vllm_adapter.prompt_graphs.choice import GraphCosts
from engine_host.vllm_adapter.prompt_graphs.inputs import GraphInputs
from engine_host.vllm_adapter.prompt_graphs.padding import GraphShape, PaddedStep, pad_step
from engine_host.vllm_adapter.state_writes import StateWritingRunner
from kv_transfer.vllm_adapter.connector import baton_config

logger = logging.getLogger(__name__)

_PROMPT_ROWS = 64, 256, 512, 768, 1024, 1536, 2560, 4096
_PROMPT_SLOTS = 4
_MAX_STREAMS = 64
_TIMED_HISTORY = 16_384


@dataclass(frozen=True)
class _Graph:
    inputs: GraphInputs
    graph: torch.cuda.CUDAGraph
    hidden_states: Tensor
    embeddings: Tensor | None
    """The model's input, if it takes images."""
    launch_seconds: float


class PromptGraphWorker(Worker):
    @property
    def write_ability(self) -> WriteAbility:
        ability: WriteAbility = self.model_runner.write_ability
        return ability

    def _make_model_runner(self) -> GPUModelRunner:
        return PromptGraphRunner(self.vllm_config, self.device)


class PromptGraphRunner(StateWritingRunner):
    """vLLM prepares every step as usual. Only the model's forward pass is replaced."""

    cudagraph_manager: Any

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.graphs: dict[GraphShape, _Graph] = {}
        """The smallest first."""
        self.padded_step: PaddedStep | None = None
        self.costs = GraphCosts(0.0, 0.0, 0.0)

    def capture_model(self, *, profile_only: bool = False) -> int:
        num_bytes: int = super().capture_model(profile_only=profile_only)
        if profile_only or not baton_config(self.vllm_config).worker.prompt_graphs:
            return num_bytes
        if reason := self._refusal():
            logger.warning("prompts take vLLM's ordinary path, not graphs: %s", reason)
            return num_bytes
        started, free = time.monotonic(), torch.cuda.mem_get_info()[0]
        num_streams = min(_MAX_STREAMS, self.max_num_reqs)
        # Beside streams, prompts take at most half of a step.
        sizes = [rows for rows in _PROMPT_ROWS if 2 * rows <= self._max_rows]
        shapes = [GraphShape(rows, _PROMPT_SLOTS, num_streams) for rows in sizes]
        with (
            torch.inference_mode(),
            graph_capture(self.device, self.cudagraph_manager.capture_stream),
        ):
            captured = {shape: self._capture(shape) for shape in reversed(shapes)}
        self.graphs = {shape: captured[shape] for shape in shapes}
        self.costs = self._measure_costs(captured[shapes[-1]])
        self.cudagraph_manager = _GraphDispatcher(self.cudagraph_manager, self)
        build = self.model_state.prepare_attn  # our graphs read nothing of what it builds
        self.model_state.prepare_attn = lambda *a, **k: {} if self.padded_step else build(*a, **k)
        torch.cuda.empty_cache()
        taken, seconds = free - torch.cuda.mem_get_info()[0], time.monotonic() - started
        logger.info(
            "captured %d prompt graphs in %.0f s: %d MiB, %s",
            *(len(shapes), seconds, taken >> 20, self.costs),
        )
        return num_bytes + taken

    def gather_batch_req_state(self, scheduler_output: Any, dummy_run: bool) -> Any:
        state, uniform_count = super().gather_batch_req_state(scheduler_output, dummy_run)
        self.padded_step = None
        if state is not None and not state.decode_graph_eligible:
            lengths, histories = state.num_scheduled_tokens, state.num_computed_prefill_tokens_np
            is_stream = (lengths == 1) & (histories > 0)
            if self.costs.favour_graph(lengths[~is_stream], histories[~is_stream]):
                fitting = (pad_step(lengths, is_stream, shape) for shape in self.graphs)
                self.padded_step = next(filter(None, fitting), None)
        return state, uniform_count

    def prepare_attn(self, input_batch: Any) -> Any:
        tables, slots = super().prepare_attn(input_batch)
        if step := self.padded_step:
            self.graphs[step.shape].inputs.fill(step, self.state_writes, input_batch, tables, slots)
        return tables, slots

    def replay(self, step: PaddedStep) -> Tensor:
        captured = self.graphs[step.shape]
        if captured.embeddings is not None:
            embedded = self.model_state.dummy_inputs_embeds(len(step.rows))  # vLLM's own buffer
            captured.embeddings.copy_(embedded[captured.inputs.tokens])
        captured.graph.replay()
        return captured.hidden_states[captured.inputs.rows]

    @torch.inference_mode()
    def _measure_costs(self, captured: _Graph) -> GraphCosts:
        """Times padding that attends to the placeholder block, which nothing else reads."""
        inputs, seconds = captured.inputs, []
        num_rows = inputs.shape.num_prompt_rows
        history = min(_TIMED_HISTORY, self.max_model_len - num_rows)
        inputs.prompt_starts[1:] = num_rows
        for length in (num_rows, num_rows, num_rows + history):  # the first replay also uploads
            inputs.seq_lens[0] = length
            torch.cuda.synchronize()
            started = time.perf_counter()
            captured.graph.replay()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
        pair_seconds = max(0.0, seconds[2] - seconds[1]) / max(1, num_rows * history)
        launch_seconds = min(graph.launch_seconds for graph in self.graphs.values())
        config, num_piecewise = self.vllm_config.compilation_config, 0
        if config.cudagraph_mode.has_piecewise_cudagraphs():
            num_piecewise = config.max_prefill_cudagraph_capture_tokens or 0
        # Ranks must choose alike, or their collectives would differ in size.
        costs: GraphCosts = get_tp_group().broadcast_object(
            GraphCosts(launch_seconds, seconds[1] / num_rows, pair_seconds, num_piecewise)
        )
        return costs

    @property
    def _max_rows(self) -> int:
        return int(min(self.max_num_tokens, self.max_model_len))

    def _refusal(self) -> str:
        config, parallel = self.vllm_config, self.parallel_config
        mode = config.compilation_config.cudagraph_mode
        obstacles = {
            "full graphs are off": not mode.has_full_cudagraphs(),
            "it speculates": config.speculative_config is not None,
            "it has LoRA adapters": self.lora_config is not None,
            "it has data-parallel ranks": parallel.data_parallel_size > 1,
            "it splits layers or rows": parallel.pipeline_parallel_size * self.dcp_size > 1,
            "--max-num-seqs is too small": self.max_num_reqs < _PROMPT_SLOTS,
            "its steps are too small": self._max_rows < 2 * _PROMPT_ROWS[0],
        }
        if reason := next((reason for reason, holds in obstacles.items() if holds), ""):
            return reason
        from engine_host.vllm_adapter.prompt_graphs.layers import refusal

        return next(filter(None, (refusal(layer) for layer, _ in self._layers().values())), "")

    def _layers(self) -> dict[str, tuple[Any, int]]:
        modules = self.vllm_config.compilation_config.static_forward_context
        groups = enumerate(self.kv_cache_config.kv_cache_groups)
        return {name: (modules[name], i) for i, group in groups for name in group.layer_names}

    def _capture(self, shape: GraphShape) -> _Graph:
        from engine_host.vllm_adapter.prompt_graphs.layers import padded_cores

        tables, slots = self.block_tables.input_block_tables, self.block_tables.slot_mappings
        inputs = GraphInputs(shape, tables, self.block_tables.block_sizes)
        empty = pad_step(np.zeros(0, np.int64), np.zeros(0, bool), shape)
        assert empty is not None
        inputs.fill(empty, {}, self.input_buffers, tables, slots)
        embeddings = None
        if self.uses_inputs_embeds:
            embeddings = torch.zeros_like(self.model_state.dummy_inputs_embeds(shape.num_rows))

        def forward(mode: CUDAGraphMode) -> Any:
            with set_forward_context(
                {},
                self.vllm_config,
                num_tokens=shape.num_rows,
                cudagraph_runtime_mode=mode,
                slot_mapping={},
                is_padding=inputs.is_padding,
            ):
                return self.model(
                    input_ids=inputs.input_ids, positions=inputs.positions, inputs_embeds=embeddings
                )

        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        with padded_cores(self._layers(), inputs, self.max_model_len):
            hidden_states = torch.empty_like(forward(CUDAGraphMode.NONE))
            with (
                capture_pool(self.cudagraph_manager.pool, self.vllm_config) as pool,
                torch.cuda.graph(graph, pool, stream=stream),
            ):
                started = time.perf_counter()
                hidden_states.copy_(forward(CUDAGraphMode.FULL))
                launch_seconds = time.perf_counter() - started
        return _Graph(inputs, graph, hidden_states, embeddings, launch_seconds)


class _GraphDispatcher:
    """Stands before vLLM's graph manager, and takes the steps that the runner has padded."""

    def __init__(self, manager: Any, runner: PromptGraphRunner) -> None:
        self._manager, self._runner = manager, runner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def dispatch(self, num_reqs: int, num_tokens: int, *args: Any, **kwargs: Any) -> Any:
        if self._runner.padded_step:
            return BatchExecutionDescriptor(CUDAGraphMode.FULL, num_tokens, num_reqs)
        return self._manager.dispatch(num_reqs, num_tokens, *args, **kwargs)

    def run_fullgraph(self, descriptor: Any) -> Any:
        step = self._runner.padded_step
        return self._runner.replay(step) if step else self._manager.run_fullgraph(descriptor)

"""The stack of layers, under the tensor names of K3's checkpoint."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tensor_model_parallel_rank
from vllm.distributed.utils import get_pp_indices
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateCopyFuncCalculator
from vllm.model_executor.models.interfaces import HasInnerState, IsHybrid, SupportsPP
from vllm.sequence import IntermediateTensors

from k3_cpu.model.kda import DeltaAttention, state_dtypes, state_shapes
from k3_cpu.model.layers import Linear, RmsNorm, Weight, attend_residuals
from k3_cpu.model.mla import LatentAttention
from k3_cpu.model.moe import LatentMoe, Mlp


class Layer(nn.Module):
    def __init__(self, vllm_config: VllmConfig, index: int) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        hidden, eps = config.hidden_size, config.rms_norm_eps
        attention = DeltaAttention if config.is_kda_layer(index) else LatentAttention
        self.self_attn = attention(vllm_config, f"model.layers.{index}.self_attn")
        self.is_dense = index < config.first_k_dense_replace
        if self.is_dense:
            self.mlp = Mlp(config, config.intermediate_size)
        else:
            self.block_sparse_moe = LatentMoe(config)
        self.opens_block = index % config.attn_res_block_size == 0
        self.input_layernorm, self.post_attention_layernorm = (RmsNorm(hidden, eps) for _ in "ab")
        self.self_attention_res_norm, self.mlp_res_norm = (RmsNorm(hidden, eps) for _ in "ab")
        self.self_attention_res_proj, self.mlp_res_proj = (Linear(hidden, 1) for _ in "ab")

    def forward(self, blocks: list[Tensor]) -> None:
        """Add this layer to `blocks`: the embedding, then one running sum for each block."""
        x = attend_residuals(blocks, self.self_attention_res_norm, self.self_attention_res_proj)
        x = self.self_attn(self.input_layernorm(x))
        blocks.append(x if self.opens_block else blocks.pop() + x)
        x = attend_residuals(blocks, self.mlp_res_norm, self.mlp_res_proj)
        feed_forward = self.mlp if self.is_dense else self.block_sparse_moe
        blocks[-1] = blocks[-1] + feed_forward(self.post_attention_layernorm(x))


class Stack(nn.Module):
    """One pipeline stage's layers. Every stage has the small weights at both ends."""

    def __init__(self, vllm_config: VllmConfig) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        self.embed_tokens = Weight(config.vocab_size, config.hidden_size)
        stages = get_pp_group()
        own = range(
            *get_pp_indices(config.num_hidden_layers, stages.rank_in_group, stages.world_size)
        )
        self.layers = nn.ModuleDict({str(index): Layer(vllm_config, index) for index in own})
        self.input_shape = 1 + -(-own.start // config.attn_res_block_size), config.hidden_size
        self.output_attn_res_norm = RmsNorm(config.hidden_size, config.rms_norm_eps)
        self.output_attn_res_proj = Linear(config.hidden_size, 1)
        self.norm = RmsNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, blocks: list[Tensor]) -> Tensor | IntermediateTensors:
        for layer in self.layers.values():
            layer(blocks)
        if not get_pp_group().is_last_rank:
            return IntermediateTensors({"blocks": torch.stack(blocks, dim=1)})
        return attend_residuals(blocks, self.output_attn_res_norm, self.output_attn_res_proj)


class K3ForCausalLM(nn.Module, HasInnerState, IsHybrid, SupportsPP):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = vllm_config.model_config.hf_text_config
        _require_k3(config)
        self.model = Stack(vllm_config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return torch.embedding(self.model.embed_tokens.weight, input_ids)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        blocks = torch.zeros(batch_size, *self.model.input_shape, dtype=dtype, device=device)
        return IntermediateTensors({"blocks": blocks})

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        **unused: Any,
    ) -> Any:
        if intermediate_tensors is None:
            return self.model([self.embed_input_ids(input_ids)])
        return self.model(list(intermediate_tensors["blocks"].unbind(1)))

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits: Tensor = self.lm_head(self.model.norm(hidden_states))
        return logits

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """A parameter that is narrower than its tensor takes this rank's share of the heads."""
        parameters, loaded = dict(self.named_parameters()), set()
        for name, tensor in weights:
            if name.startswith("model.layers.") and name.split(".")[2] not in self.model.layers:
                continue
            target = parameters[name]
            for axis, size in enumerate(target.shape):
                if tensor.shape[axis] != size:
                    tensor = tensor.narrow(axis, get_tensor_model_parallel_rank() * size, size)
            target.copy_(tensor)
            loaded.add(name)
        return loaded

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> tuple[Any, ...]:
        return state_shapes(vllm_config)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> tuple[Any, ...]:
        return state_dtypes(vllm_config)

    @classmethod
    def get_mamba_state_copy_func(cls) -> Any:
        return MambaStateCopyFuncCalculator.kda_state_copy_func()


def _require_k3(config: Any) -> None:
    """Kimi Linear shares this architecture's name, and would load into wrong arithmetic."""
    features = {
        "use_full_rank_gate": config.linear_attn_config.get("use_full_rank_gate"),
        "gate_lower_bound": config.linear_attn_config.get("gate_lower_bound"),
        "mla_use_output_gate": config.mla_use_output_gate,
        "attn_res_block_size": config.attn_res_block_size,
        "latent_moe_use_norm": config.latent_moe_use_norm,
        "hidden_act=situ": config.hidden_act == "situ",
        "unquantised weights": not getattr(config, "quantization_config", None),
    }
    if missing := [name for name, present in features.items() if not present]:
        raise ValueError(f"the CPU model runs only K3's architecture, with {', '.join(missing)}")

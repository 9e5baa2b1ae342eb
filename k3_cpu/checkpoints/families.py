"""Seeded checkpoints of other architectures, one for each kind of cache that K3 lacks.

Each has three layers of its kind and one of full attention, and K3's seeded tokenizer.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from k3_cpu.checkpoints.shapes import CONVOLUTION_TAPS, HEAD_DIM, SHAPES
from k3_cpu.checkpoints.weights import SeededWeights, Tensors

FAMILY_SHAPE = replace(SHAPES["k3-mini"], hidden=512, num_heads=4, num_experts=0)
WINDOW_TOKENS = 48

_HIDDEN, _WIDTH, _NUM_HEADS, _NUM_KV_HEADS = FAMILY_SHAPE.hidden, 512, FAMILY_SHAPE.num_heads, 2
_LAST = FAMILY_SHAPE.num_layers - 1
_NUM_KEY_HEADS, _NUM_VALUE_HEADS, _NUM_EXPERTS = 2, 4, 4
_NUM_MAMBA_HEADS, _MAMBA_HEAD_DIM, _NUM_MAMBA_GROUPS, _MAMBA_STATE_DIM = 16, 64, 2, 128


@dataclass(frozen=True)
class SeededFamily:
    layer_type: str
    fields: dict[str, Any]
    """Of `config.json`."""
    layer: Callable[[SeededWeights, str, bool], Tensors]
    """The tensors under a layer's name, and whether it is the one of full attention."""
    norm_offset: float = 0.0
    """What the architecture adds to the weight of each norm of the residual stream."""

    def config(self) -> dict[str, Any]:
        return {
            **FAMILY_SHAPE.common_config(),
            "num_attention_heads": _NUM_HEADS,
            "num_key_value_heads": _NUM_KV_HEADS,
            "head_dim": HEAD_DIM,
            "intermediate_size": _WIDTH,
            "hidden_act": "silu",
            "tie_word_embeddings": False,
            "layer_types": [self.layer_type] * _LAST + ["full_attention"],
            **self.fields,
        }

    def tensors(self, weights: SeededWeights) -> Tensors:
        yield from weights.embedding_and_head()
        norms = ["model.norm"]
        for index in range(FAMILY_SHAPE.num_layers):
            at = f"model.layers.{index}"
            norms += [f"{at}.input_layernorm", f"{at}.post_attention_layernorm"]
            yield from self.layer(weights, at, index == _LAST)
        for name, values in (weights.norm(norm, _HIDDEN) for norm in norms):
            yield name, values - np.float32(self.norm_offset)


def _attention(weights: SeededWeights, at: str, is_gated: bool = False) -> Tensors:
    width = _NUM_HEADS * HEAD_DIM
    yield weights.linear(f"{at}.q_proj", _HIDDEN, width * (1 + is_gated), gain=2.0)
    yield weights.linear(f"{at}.k_proj", _HIDDEN, _NUM_KV_HEADS * HEAD_DIM)
    yield weights.linear(f"{at}.v_proj", _HIDDEN, _NUM_KV_HEADS * HEAD_DIM)
    yield weights.writer(f"{at}.o_proj", width, gain=1.5)


def _recurrence(weights: SeededWeights, at: str, num_heads: int, num_channels: int) -> Tensors:
    """Heads remember from a few tokens to several hundred."""
    yield f"{at}.A_log", np.linspace(-4, 0, num_heads, dtype=np.float32)
    yield f"{at}.dt_bias", np.full(num_heads, -2, np.float32)
    name = f"{at}.conv1d.weight"
    yield name, weights.normal(name, num_channels, 1, CONVOLUTION_TAPS, std=0.5)


def _window_layer(weights: SeededWeights, at: str, is_full: bool) -> Tensors:
    yield from _attention(weights, f"{at}.self_attn")
    yield from weights.mlp(f"{at}.mlp", _WIDTH)


def _gated_delta_layer(weights: SeededWeights, at: str, is_full: bool) -> Tensors:
    if not is_full:
        mixer = f"{at}.linear_attn"
        keys, values = _NUM_KEY_HEADS * HEAD_DIM, _NUM_VALUE_HEADS * HEAD_DIM
        yield weights.linear(f"{mixer}.in_proj_qkvz", _HIDDEN, 2 * keys + 2 * values)
        yield weights.linear(f"{mixer}.in_proj_ba", _HIDDEN, 2 * _NUM_VALUE_HEADS)
        yield from _recurrence(weights, mixer, _NUM_VALUE_HEADS, 2 * keys + values)
        yield weights.norm(f"{mixer}.norm", HEAD_DIM)
        yield weights.writer(f"{mixer}.out_proj", values, gain=1.0)
        yield from weights.mlp(f"{at}.mlp", _WIDTH)
        return
    yield from _attention(weights, f"{at}.self_attn", is_gated=True)
    for part in "qk":
        yield f"{at}.self_attn.{part}_norm.weight", np.full(HEAD_DIM, 0.5, np.float32)
    # vLLM wants one layer of experts. Every token takes them all, so that none can tie.
    yield weights.linear(f"{at}.mlp.gate", _HIDDEN, _NUM_EXPERTS)
    yield weights.linear(f"{at}.mlp.shared_expert_gate", _HIDDEN, 1)
    for expert in ("shared_expert", *(f"experts.{index}" for index in range(_NUM_EXPERTS))):
        yield from weights.mlp(f"{at}.mlp.{expert}", _WIDTH)


def _mamba2_layer(weights: SeededWeights, at: str, is_full: bool) -> Tensors:
    yield weights.linear(f"{at}.shared_mlp.input_linear", _HIDDEN, 2 * _WIDTH)
    yield weights.writer(f"{at}.shared_mlp.output_linear", _WIDTH, gain=0.6)
    if is_full:
        yield from _attention(weights, f"{at}.self_attn")
        return
    mixer, width = f"{at}.mamba", _NUM_MAMBA_HEADS * _MAMBA_HEAD_DIM
    num_channels = width + 2 * _NUM_MAMBA_GROUPS * _MAMBA_STATE_DIM
    yield weights.linear(f"{mixer}.in_proj", _HIDDEN, width + num_channels + _NUM_MAMBA_HEADS)
    yield from _recurrence(weights, mixer, _NUM_MAMBA_HEADS, num_channels)
    # This takes away the mean that SiLU adds, which would drown the tokens in a long memory.
    yield f"{mixer}.conv1d.bias", np.full(num_channels, -1, np.float32)
    yield f"{mixer}.D", np.full(_NUM_MAMBA_HEADS, 0.1, np.float32)
    yield weights.norm(f"{mixer}.norm", width)
    yield weights.writer(f"{mixer}.out_proj", width, gain=0.7)


FAMILIES = {
    "window-mini": SeededFamily(
        "sliding_attention",
        {
            "architectures": ["MistralForCausalLM"],
            "model_type": "ministral",
            "sliding_window": WINDOW_TOKENS,
        },
        _window_layer,
    ),
    "gdn-mini": SeededFamily(
        "linear_attention",
        {
            "architectures": ["Qwen3NextForCausalLM"],
            "model_type": "qwen3_next",
            "linear_num_key_heads": _NUM_KEY_HEADS,
            "linear_num_value_heads": _NUM_VALUE_HEADS,
            "linear_key_head_dim": HEAD_DIM,
            "linear_value_head_dim": HEAD_DIM,
            "linear_conv_kernel_dim": CONVOLUTION_TAPS,
            "mlp_only_layers": list(range(_LAST)),
            "num_experts": _NUM_EXPERTS,
            "num_experts_per_tok": _NUM_EXPERTS,
            "moe_intermediate_size": _WIDTH,
            "shared_expert_intermediate_size": _WIDTH,
        },
        _gated_delta_layer,
        norm_offset=1.0,
    ),
    "mamba2-mini": SeededFamily(
        "linear_attention",
        {
            "architectures": ["GraniteMoeHybridForCausalLM"],
            "model_type": "granitemoehybrid",
            "mamba_n_heads": _NUM_MAMBA_HEADS,
            "mamba_d_head": _MAMBA_HEAD_DIM,
            "mamba_n_groups": _NUM_MAMBA_GROUPS,
            "mamba_d_state": _MAMBA_STATE_DIM,
            "mamba_d_conv": CONVOLUTION_TAPS,
            "mamba_expand": _NUM_MAMBA_HEADS * _MAMBA_HEAD_DIM // _HIDDEN,
            "mamba_chunk_size": 128,
            "num_local_experts": 0,
            "shared_intermediate_size": _WIDTH,
            "attention_multiplier": HEAD_DIM**-0.5,
        },
        _mamba2_layer,
    ),
}

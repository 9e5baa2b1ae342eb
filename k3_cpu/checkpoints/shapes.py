"""The sizes of the seeded checkpoints. Head, latent and convolution sizes are always K3's."""

from dataclasses import dataclass, replace
from typing import Any

from k3_cpu.checkpoints.vocabulary import END_OF_MESSAGE, PAD, VOCAB_SIZE, control_id

HEAD_DIM = 128
LATENT_DIM = 512
SHARED_KEY_DIM = 64
CONVOLUTION_TAPS = 4

_MXFP4 = {
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
    "format": "mxfp4-pack-quantized",
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32},
        }
    },
    "ignore": [r"re:(?!.*\.experts\.).*"],
}


@dataclass(frozen=True)
class Shape:
    num_layers: int
    hidden: int
    num_heads: int
    query_rank: int
    dense_width: int
    num_experts: int
    top_k: int
    expert_latent: int
    expert_width: int
    residual_block: int
    context: int
    has_vision: bool = False
    is_packed: bool = False
    """Routed experts in MXFP4. vLLM reads K3's form of it only under the vision wrapper."""
    vocab_size: int = VOCAB_SIZE
    mla_period: int = 4

    def is_mla(self, layer: int) -> bool:
        """The last of each period, and the last of all."""
        return (layer + 1) % self.mla_period == 0 or (layer == self.num_layers - 1 and layer > 3)

    def common_config(self) -> dict[str, Any]:
        """The fields of `config.json` that every architecture has."""
        return {
            "dtype": "bfloat16",
            "vocab_size": self.vocab_size,
            "bos_token_id": None,
            "eos_token_id": control_id(END_OF_MESSAGE),
            "pad_token_id": control_id(PAD),
            "max_position_embeddings": self.context,
            "num_hidden_layers": self.num_layers,
            "hidden_size": self.hidden,
            "rms_norm_eps": 1e-5,
        }

    def config(self) -> dict[str, Any]:
        """The checkpoint's `config.json`, which counts layers from 1."""
        layers = range(self.num_layers)
        return {
            "architectures": ["KimiLinearForCausalLM"],
            "model_type": "kimi_linear",
            **self.common_config(),
            "attn_res_block_size": self.residual_block,
            "linear_attn_config": {
                "kda_layers": [i + 1 for i in layers if not self.is_mla(i)],
                "full_attn_layers": [i + 1 for i in layers if self.is_mla(i)],
                "num_heads": self.num_heads,
                "head_dim": HEAD_DIM,
                "short_conv_kernel_size": CONVOLUTION_TAPS,
                "gate_lower_bound": -5.0,
                "use_full_rank_gate": True,
            },
            "num_attention_heads": self.num_heads,
            "q_lora_rank": self.query_rank,
            "kv_lora_rank": LATENT_DIM,
            "qk_nope_head_dim": HEAD_DIM,
            "qk_rope_head_dim": SHARED_KEY_DIM,
            "v_head_dim": HEAD_DIM,
            "mla_use_nope": True,
            "mla_use_output_gate": True,
            "hidden_act": "situ",
            "activation_situ_beta": 4.0,
            "activation_situ_linear_beta": 25.0,
            "first_k_dense_replace": 1,
            "intermediate_size": self.dense_width,
            "num_experts": self.num_experts,
            "num_experts_per_token": self.top_k,
            "num_shared_experts": 2,
            "moe_intermediate_size": self.expert_width,
            "routed_expert_hidden_size": self.expert_latent,
            "latent_moe_use_norm": True,
            **({"quantization_config": _MXFP4} if self.is_packed else {}),
        }


SHAPES = {
    # Twelve heads are one TP8 rank's share of K3, and the fewest that the fused GPU kernel takes.
    "k3-mini": Shape(
        num_layers=4,
        hidden=384,
        num_heads=12,
        query_rank=128,
        dense_width=512,
        num_experts=8,
        top_k=3,
        expert_latent=128,
        expert_width=128,
        residual_block=2,
        context=131_072,
    ),
    "k3-slice": Shape(
        num_layers=8,
        hidden=7168,
        num_heads=96,
        query_rank=1536,
        dense_width=33792,
        num_experts=16,
        top_k=8,
        expert_latent=3584,
        expert_width=3072,
        residual_block=12,
        context=262_144,
    ),
}
# K3's 93 layers with light matrices: the cache and attention of one TP8 rank, and of one TP1 rank.
SHAPES["k3-tall"] = replace(
    SHAPES["k3-mini"], num_layers=93, num_heads=96, residual_block=12, context=1_048_576
)
SHAPES["k3-rank"] = replace(
    SHAPES["k3-tall"],
    hidden=1536,
    num_heads=12,
    query_rank=512,
    dense_width=2048,
    expert_latent=768,
    expert_width=384,
)
# For two ranks: each gets twelve heads, or as a pipeline stage a layer of each kind.
SHAPES["k3-duo"] = replace(SHAPES["k3-mini"], num_heads=24, mla_period=2)
SHAPES["k3-mini-vision"] = replace(SHAPES["k3-mini"], has_vision=True)
SHAPES["k3-slice-mxfp4"] = replace(SHAPES["k3-slice"], has_vision=True, is_packed=True)

# Each DSpark draft, with its target's shape.
DRAFTS = {f"{name}-dspark": SHAPES[name] for name in ("k3-mini", "k3-slice", "k3-rank")}
WINDOW_DRAFTS = {"k3-mini-dspark-window": SHAPES["k3-mini"]}

"""A seeded DSpark draft for a seeded target. It needs a GPU.

An untrained draft is almost never right. This one only ever proposes one of two letters, chosen
from its own cache, so some of its drafts are accepted when the target is biased to the same two.
"""

from typing import Any

import numpy as np

from k3_cpu.checkpoints.shapes import HEAD_DIM, LATENT_DIM, SHARED_KEY_DIM, Shape
from k3_cpu.checkpoints.vocabulary import PAD, VOCAB_SIZE, control_id
from k3_cpu.checkpoints.weights import SeededWeights, Tensors

DRAFTED_IDS = (ord("a"), ord("b"))

_NUM_LAYERS, _MARKOV_RANK, _MLP_WIDTH = 1, 64, 512


def draft_config(target: Shape) -> dict[str, Any]:
    return {
        "architectures": ["K3DSparkModel"],
        "model_type": "k3_dspark",
        "dtype": "bfloat16",
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": target.context,
        "num_hidden_layers": _NUM_LAYERS,
        "hidden_size": target.hidden,
        "intermediate_size": _MLP_WIDTH,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "num_attention_heads": target.num_heads,
        "num_key_value_heads": target.num_heads,
        "q_lora_rank": target.query_rank,
        "kv_lora_rank": LATENT_DIM,
        "qk_nope_head_dim": HEAD_DIM,
        "qk_rope_head_dim": SHARED_KEY_DIM,
        "v_head_dim": HEAD_DIM,
        "target_hidden_size": target.hidden,
        "target_layer_ids": [0, 2],
        "num_target_layers": 2,
        "markov_rank": _MARKOV_RANK,
        "mask_token_id": control_id(PAD),
        "block_size": 3,
    }


def markov_head() -> Tensors:
    embedding, bias = np.zeros((2, VOCAB_SIZE, _MARKOV_RANK), np.float32)
    embedding[:, 0], bias[list(DRAFTED_IDS), 0] = 1.0, 100.0
    yield "markov_head.markov_w1.weight", embedding
    yield "markov_head.markov_w2.weight", bias


def draft_tensors(weights: SeededWeights) -> Tensors:
    hidden = weights.shape.hidden
    yield weights.linear("context_proj", 2 * hidden, hidden)
    yield weights.norm("context_norm", hidden)
    yield weights.norm("final_norm", hidden)
    yield from markov_head()
    for layer in range(_NUM_LAYERS):
        at = f"layers.{layer}"
        yield weights.norm(f"{at}.input_layernorm", hidden)
        yield weights.norm(f"{at}.post_attention_layernorm", hidden)
        yield from weights.latent_attention(f"{at}.self_attn")
        yield from weights.mlp(f"{at}.mlp", _MLP_WIDTH)

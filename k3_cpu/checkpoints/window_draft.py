"""A seeded DSpark draft with a sliding window, in the Qwen3 form of vLLM's recipe. It needs a GPU.

A draft's cache cannot change an answer, only how many drafts are accepted. So this one's drafts
tell of its cache: every value in it is 1, attention averages the window, and the draft proposes the
first of `DRAFTED_IDS` while over half of the window is there, and otherwise the second.
"""

from typing import Any

import numpy as np

from k3_cpu.checkpoints.draft import DRAFTED_IDS, draft_config, markov_head
from k3_cpu.checkpoints.shapes import HEAD_DIM, Shape
from k3_cpu.checkpoints.vocabulary import VOCAB_SIZE
from k3_cpu.checkpoints.weights import SeededWeights, Tensors

DRAFT_WINDOW_TOKENS = 256

_NUM_HEADS, _NUM_KV_HEADS, _SIGNAL = 4, 2, 100.0


def window_draft_config(target: Shape) -> dict[str, Any]:
    of_mla = ("lora_rank", "_head_dim")
    return {
        **{name: each for name, each in draft_config(target).items() if not name.endswith(of_mla)},
        "architectures": ["Qwen3DSparkModel"],
        "model_type": "qwen3",
        "num_attention_heads": _NUM_HEADS,
        "num_key_value_heads": _NUM_KV_HEADS,
        "head_dim": HEAD_DIM,
        "attention_bias": True,
        "layer_types": ["sliding_attention"],
        "use_sliding_window": True,
        "sliding_window": DRAFT_WINDOW_TOKENS,
        "tie_word_embeddings": False,
    }


def window_draft_tensors(weights: SeededWeights) -> Tensors:
    hidden, width, at = weights.shape.hidden, _NUM_HEADS * HEAD_DIM, "layers.0.self_attn"
    yield weights.linear("fc", 2 * hidden, hidden)
    for name in ("hidden_norm", "norm", "layers.0.input_layernorm"):
        yield weights.norm(name, hidden)
    yield weights.norm("layers.0.post_attention_layernorm", hidden)
    yield from weights.mlp("layers.0.mlp", draft_config(weights.shape)["intermediate_size"])
    yield from markov_head()
    for part, num_heads in (("q", _NUM_HEADS), ("k", _NUM_KV_HEADS), ("v", _NUM_KV_HEADS)):
        yield weights.linear(f"{at}.{part}_proj", hidden, num_heads * HEAD_DIM, float(part == "k"))
        yield f"{at}.{part}_proj.bias", np.full(num_heads * HEAD_DIM, part == "v", np.float32)
    for part in "qk":
        yield weights.norm(f"{at}.{part}_norm", HEAD_DIM)
    output, bias = np.zeros((hidden, width), np.float32), np.zeros(hidden, np.float32)
    output[0], bias[0] = _SIGNAL / width, -_SIGNAL / 2
    yield f"{at}.o_proj.weight", output
    yield f"{at}.o_proj.bias", bias
    head = np.zeros((VOCAB_SIZE, hidden), np.float32)
    head[list(DRAFTED_IDS), 0] = 1.0, -1.0
    yield "lm_head.weight", head

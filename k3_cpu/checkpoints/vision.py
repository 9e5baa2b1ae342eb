"""K3's vision wrapper around a seeded text model, with a small seeded tower. It needs a GPU."""

from typing import Any

from k3_cpu.checkpoints.vocabulary import END_OF_MESSAGE, IMAGE, PAD, control_id
from k3_cpu.checkpoints.weights import SeededWeights, Tensors

TEXT_PREFIX = "language_model."

_PATCH, _MERGE, _GRID = 14, 2, 16
_WIDTH, _NUM_HEADS, _NUM_LAYERS = 256, 2, 2

PREPROCESSOR = {
    "media_proc_cfg": {
        "patch_size": _PATCH,
        "merge_kernel_size": _MERGE,
        "temporal_merge_kernel_size": 4,
        "in_patch_limit": 4096,
        "patch_limit_on_one_side": 64,
        "fixed_output_tokens": None,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
}


def wrap_config(text_config: dict[str, Any]) -> dict[str, Any]:
    return {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": "kimi_k3",
        "dtype": "bfloat16",
        "eos_token_id": control_id(END_OF_MESSAGE),
        "pad_token_id": control_id(PAD),
        "image_placeholder": IMAGE,
        "media_placeholder_token_id": control_id("<|media_pad|>"),
        "tie_word_embeddings": False,
        "text_config": text_config,
        "vision_config": {
            "patch_size": _PATCH,
            "merge_kernel_size": [_MERGE, _MERGE],
            "init_pos_emb_height": _GRID,
            "init_pos_emb_width": _GRID,
            "vt_hidden_size": _WIDTH,
            "qkv_hidden_size": _WIDTH,
            "vt_intermediate_size": 2 * _WIDTH,
            "vt_num_attention_heads": _NUM_HEADS,
            "vt_num_hidden_layers": _NUM_LAYERS,
            "text_hidden_size": text_config["hidden_size"],
        },
    }


def tower(weights: SeededWeights) -> Tensors:
    name = "vision_tower.patch_embed.proj.weight"
    yield name, weights.normal(name, _WIDTH, 3, _PATCH, _PATCH, std=(3 * _PATCH**2) ** -0.5)
    name = "vision_tower.patch_embed.pos_emb.weight"
    yield name, weights.normal(name, _GRID, _GRID, _WIDTH, std=0.3)
    for layer in range(_NUM_LAYERS):
        at = f"vision_tower.encoder.blocks.{layer}"
        yield weights.norm(f"{at}.norm0", _WIDTH)
        yield weights.norm(f"{at}.norm1", _WIDTH)
        yield weights.linear(f"{at}.wqkv", _WIDTH, 3 * _WIDTH)
        yield weights.linear(f"{at}.wo", _WIDTH, _WIDTH)
        yield weights.linear(f"{at}.mlp.fc0", _WIDTH, 2 * _WIDTH)
        yield weights.linear(f"{at}.mlp.fc1", 2 * _WIDTH, _WIDTH)
    yield weights.norm("vision_tower.encoder.final_layernorm", _WIDTH)
    merged = _WIDTH * _MERGE**2
    yield weights.linear("mm_projector.proj.0", merged, merged)
    yield weights.writer("mm_projector.proj.2", merged, gain=1.0)
    yield weights.norm("mm_projector.post_norm", weights.shape.hidden)

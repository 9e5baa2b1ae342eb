"""What a model's `config.json` alone says of whether it can run. Nothing here loads vLLM.

A configuration need not show every obstacle, so the engine checks its real layers again at start.
"""

from collections.abc import Mapping
from typing import Any

from baton.models import K3_TYPES

_ROW_LAYERS = {"full_attention", "attention", "sliding_attention", "deepseek_sparse_attention"}
_ROW_LAYERS |= {"indexed_attention", "moe", "mlp"}
_STATE_LAYERS = {"linear_attention", "mamba", "hybrid"}
# For each recurrence that Baton moves, fields that only it has.
_STATE_FIELDS = {
    "KDA": ("linear_attn_config",),
    "Gated DeltaNet": ("linear_num_key_heads",),
    "Mamba2": ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "ssm_state_size", "n_groups"),
}
_UNKNOWN_FIELDS = {
    "is_encoder_decoder": "cross-attention",
    "attention_chunk_size": "chunked local attention",
    "compress_ratios": "compressed attention",
    "conv_L_cache": "a short convolution's state",
    "param_sink_number": "attention with static sinks",
}
_UNNAMED_STATE_FIELDS = "mamba_d_state", "state_size", "attn_type_list"
_COMPILED_ACTIVATIONS = "gelu_new", "gelu_fast", "quick_gelu"
_GPU_FIELDS = {
    "quantization_config": "quantised weights",
    "num_experts": "experts",
    "num_local_experts": "experts",
    "n_routed_experts": "experts",
    "kv_lora_rank": "latent attention",
    "attn_logit_softcapping": "a soft cap on attention",
    "alibi": "ALiBi",
}

Fields = Mapping[str, Any]


def unknown_cache_kind(config: Fields) -> str | None:
    """What the model keeps between tokens, if a snapshot cannot hold it."""
    text = _text_fields(config)
    if found := next((kind for name, kind in _UNKNOWN_FIELDS.items() if text.get(name)), None):
        return found
    layer_types = _layer_types(text)
    if unknown := sorted(layer_types - _ROW_LAYERS - _STATE_LAYERS):
        return f"layers of type {unknown[0]!r}"
    has_state = layer_types & _STATE_LAYERS or any(map(text.get, _UNNAMED_STATE_FIELDS))
    if has_state and not _recurrence(text):
        return f"a recurrent state other than {', '.join(_STATE_FIELDS)}"
    return None


def missing_on_cpu(config: Fields) -> str | None:
    """What the model has that only a GPU's kernels compute."""
    text = _text_fields(config)
    if config.get("model_type") in K3_TYPES:
        return "K3's vision wrapper"
    if text.get("dsa_config"):
        return "K3.1's sparse attention"
    if config.get("model_type") == "kimi_linear":
        return None if text.get("attn_res_block_size") else "Kimi Linear's layers"
    if recurrence := _recurrence(text):
        return f"{recurrence} layers"
    for name in ("hidden_act", "activation_function", "activation"):
        if text.get(name) in _COMPILED_ACTIVATIONS:
            return f"the activation {text[name]}"
    found = next((what for name, what in _GPU_FIELDS.items() if text.get(name)), None)
    return found or unknown_cache_kind(config)


def _text_fields(config: Fields) -> Fields:
    text = config.get("text_config")
    return {**config, **text} if isinstance(text, dict) else config


def _layer_types(text: Fields) -> set[str]:
    types = text.get("layer_types") or text.get("layers_block_type")
    return set(map(str, types)) if isinstance(types, list) else set()


def _recurrence(text: Fields) -> str | None:
    return next((kind for kind, names in _STATE_FIELDS.items() if any(map(text.get, names))), None)

"""What a gateway and a worker must share for token ids and vLLM's messages to mean the same.

The weights are no part of it, so that new weights can be rolled out. Nor is it part of a
snapshot's fingerprint.
"""

import json
from collections.abc import Mapping
from hashlib import sha256
from importlib.metadata import version
from typing import Any

_SIZES = {
    "layers": ("num_hidden_layers", "n_layer"),
    "wide": ("hidden_size", "n_embd"),
    "heads": ("num_attention_heads", "n_head"),
}


def identify_model(
    config: Mapping[str, Any], vocabulary: Mapping[str, int] | None
) -> dict[str, str]:
    """`config` is the checkpoint's config.json. Without a tokenizer, there is no vocabulary."""
    text = config.get("text_config") or config
    sizes = {unit: text.get(name, text.get(alias)) for unit, (name, alias) in _SIZES.items()}
    shape = ", ".join(f"{size} {unit}" for unit, size in sizes.items() if size)
    identity = {
        "architecture": f"{config.get('model_type')} ({shape})",
        # A gateway may run the CPU build beside workers that run the CUDA build.
        "vLLM version": version("vllm").partition("+")[0],
    }
    if vocabulary is not None:
        digest = sha256(json.dumps(dict(vocabulary), sort_keys=True).encode()).hexdigest()[:12]
        identity["tokenizer"] = f"{digest} ({len(vocabulary)} tokens)"
    return identity


def describe_mismatch(worker: Mapping[str, str], gateway: Mapping[str, str]) -> str:
    """Empty if they agree on all that both know."""
    return "; ".join(
        f"its {name} is {worker[name]}, and the gateway's is {gateway[name]}"
        for name in sorted(gateway)
        if name in worker and worker[name] != gateway[name]
    )

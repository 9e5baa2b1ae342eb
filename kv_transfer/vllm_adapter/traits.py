"""What, beside the layout, decides the meaning of a cache's bytes."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig

from kv_transfer.worker.weights_id import digest_weights

# Raise this when keys, checksums or offers change meaning, so that releases do not pair.
SNAPSHOT_FORMAT = "1"


def engine_traits(vllm_config: VllmConfig, weights_id: str | None) -> dict[str, str]:
    model, speculation = vllm_config.model_config, vllm_config.speculative_config
    draft = speculation.draft_model_config if speculation else None
    is_dummy = vllm_config.load_config.load_format == "dummy"
    overrides = json.dumps(model.hf_overrides, sort_keys=True, default=str)
    return {
        "snapshot_format": SNAPSHOT_FORMAT,
        "weights": weights_id or (f"dummy-{model.seed}" if is_dummy else _digest(model)),
        "hf_overrides": sha256(overrides.encode()).hexdigest()[:16] if model.hf_overrides else "",
        "draft_weights": _digest(draft) if draft and draft.model != model.model else "",
        "draft_tokens": str(speculation.num_speculative_tokens) if speculation else "",
        "dtype": str(model.dtype).removeprefix("torch."),
        "quantization": model.quantization or "",
        # GPU kernels and the CPU model need not order a state's axes alike.
        "device": vllm_config.device_config.device_type,
    }


def _digest(model: Any) -> str:
    folder = Path(model.model)
    if not folder.is_dir():
        from huggingface_hub import hf_hub_download

        config = hf_hub_download(
            model.model, "config.json", revision=model.revision, local_files_only=True
        )
        folder = Path(config).parent
    return digest_weights(folder)

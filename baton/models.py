"""From a model's name to its files and the vLLM flags that it needs."""

import contextlib
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from cluster_api.config import Config
from cluster_api.errors import UserError
from k3_cpu.checkpoints.store import MODEL_NAMES, ensure_checkpoint, is_seeded_checkpoint
from k3_cpu.plugin import has_gpu

K3_TYPES = ("kimi_k3", "kimi_k31")
_TEXT_FILES = ["*.json", "*.txt", "*.model", "*.py", "*.jinja", "*.tiktoken"]


@dataclass(frozen=True)
class ModelFiles:
    folder: Path
    is_k3: bool
    is_seeded: bool

    def _shared_flags(self) -> list[str]:
        k3 = ["--tokenizer-mode=kimi_k3", "--reasoning-parser=kimi_k3"] if self.is_k3 else []
        # Only our own checkpoints' code is trusted unasked.
        return [f"--model={self.folder}", *k3, *(["--trust-remote-code"] if self.is_seeded else [])]

    def engine_flags(self) -> list[str]:
        cpu = [] if has_gpu() else ["--dtype=float32", "--async-scheduling"]
        return [*self._shared_flags(), *cpu]

    def frontend_flags(self) -> list[str]:
        tools = ["--tool-call-parser=kimi_k3", "--enable-auto-tool-choice"] if self.is_k3 else []
        return [*self._shared_flags(), *tools]

    @property
    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("*.safetensors"))


def configured_model(config: Config, with_weights: bool = True) -> ModelFiles:
    return find_model(config.model, with_weights, config.model_revision, config.model_cache)


def find_model(
    name: str, with_weights: bool = True, revision: str | None = None, cache: Path | None = None
) -> ModelFiles:
    """Makes a seeded checkpoint or downloads from the hub if need be. Raises UserError."""
    if revision and (name in MODEL_NAMES or Path(name).expanduser().is_dir()):
        raise UserError(f"model_revision is for a Hugging Face name, and {name!r} is not one")
    if name in MODEL_NAMES:
        folder = ensure_checkpoint(name)
    elif Path(name).expanduser().is_dir():
        folder = Path(name).expanduser().resolve()
    elif name.startswith(("/", ".", "~")):
        raise UserError(f"the model folder {name!r} does not exist")
    else:
        folder = _download(name, with_weights, revision, cache)
    model_type, is_seeded = (
        read_fields(folder, name).get("model_type"),
        is_seeded_checkpoint(folder),
    )
    return ModelFiles(folder, is_seeded or model_type in K3_TYPES, is_seeded)


def read_fields(folder: Path, name: str) -> dict[str, Any]:
    """The model's `config.json`. Raises UserError."""
    try:
        fields = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"the model {name!r} has no readable config.json: {error}") from None
    if not isinstance(fields, dict):
        raise UserError(f"the model {name!r} has a config.json that is not an object")
    return fields


def _download(name: str, with_weights: bool, revision: str | None, cache: Path | None) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [*_TEXT_FILES, *(["*.safetensors"] if with_weights else [])]
    download = partial(snapshot_download, name, revision=revision, allow_patterns=patterns)
    try:
        return Path(download(etag_timeout=10))
    except Exception as error:
        if cache:
            with contextlib.suppress(OSError, ValueError):
                return Path(download(cache_dir=cache, local_files_only=True))
        wanted = f"its revision {revision!r}" if revision else "it"
        raise UserError(
            f"the model {name!r} is not {', '.join(MODEL_NAMES)} or a folder, "
            f"and the hub did not give {wanted} ({type(error).__name__})"
        ) from None

"""From a model's name to its files and the vLLM flags that it needs."""

import json
from dataclasses import dataclass
from pathlib import Path

from cluster_api.errors import UserError
from k3_cpu.checkpoints.shapes import SHAPES
from k3_cpu.checkpoints.store import ensure_checkpoint, is_seeded_checkpoint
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


def find_model(name: str, with_weights: bool = True) -> ModelFiles:
    """Makes a seeded checkpoint or downloads from the hub if need be. Raises UserError."""
    if name in SHAPES:
        folder = ensure_checkpoint(name)
    elif Path(name).expanduser().is_dir():
        folder = Path(name).expanduser().resolve()
    elif name.startswith(("/", ".", "~")):
        raise UserError(f"the model folder {name!r} does not exist")
    else:
        folder = _download(name, with_weights)
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"the model {name!r} has no readable config.json: {error}") from None
    is_seeded = is_seeded_checkpoint(folder)
    return ModelFiles(folder, is_seeded or config.get("model_type") in K3_TYPES, is_seeded)


def _download(name: str, with_weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [*_TEXT_FILES, *(["*.safetensors"] if with_weights else [])]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, etag_timeout=10))
    except Exception as error:
        raise UserError(
            f"the model {name!r} is not {', '.join(SHAPES)} or a folder, "
            f"and the hub did not give it ({type(error).__name__})"
        ) from None

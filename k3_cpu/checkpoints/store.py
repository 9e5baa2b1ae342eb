"""Writing a seeded checkpoint, and keeping it in the user's cache."""

import json
import os
import struct
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from k3_cpu.checkpoints import vision
from k3_cpu.checkpoints.draft import draft_config, draft_tensors
from k3_cpu.checkpoints.families import FAMILIES, FAMILY_SHAPE
from k3_cpu.checkpoints.shapes import DRAFTS, SHAPES, WINDOW_DRAFTS, Shape
from k3_cpu.checkpoints.vocabulary import END_OF_MESSAGE, PAD, tokenizer_json
from k3_cpu.checkpoints.weights import SeededWeights, Tensors
from k3_cpu.checkpoints.window_draft import window_draft_config, window_draft_tensors

# Raise this with any change to the files, so that a cached checkpoint is made again.
REVISION = 1
MODEL_NAMES = (*SHAPES, *FAMILIES)
CHECKPOINT_NAMES = (*MODEL_NAMES, *DRAFTS, *WINDOW_DRAFTS)

_AUTO_MAP = {"AutoTokenizer": [None, "tokenization_k3.SeededK3Tokenizer"]}
_TOKENIZER_CODE = "from k3_cpu.tokenizer import SeededK3Tokenizer\n"


def ensure_checkpoint(name: str) -> Path:
    """The folder of a named checkpoint, made on first use. Safe from several processes."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "baton" / "models"
    folder = cache / f"{name}-r{REVISION}"
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / f"{name}.lock"), tempfile.TemporaryDirectory(dir=cache) as scratch:
            if not folder.exists():
                _write_named(Path(scratch) / name, name).rename(folder)
    return folder


def is_seeded_checkpoint(folder: Path) -> bool:
    """Whether the only code that this folder holds or points to is this package's tokenizer."""
    try:
        code = {path.name: path.read_text() for path in folder.rglob("*.py")}
        settings = {
            path.name: json.loads(path.read_bytes()) for path in folder.glob("*config.json")
        }
    except (OSError, ValueError):
        return False
    pointers = {name: each["auto_map"] for name, each in settings.items() if "auto_map" in each}
    is_our_code = code == {"tokenization_k3.py": _TOKENIZER_CODE}
    return is_our_code and pointers == {"tokenizer_config.json": _AUTO_MAP}


def write_checkpoint(folder: Path, shape: Shape, seed: int = 0) -> Path:
    folder.mkdir(parents=True)
    write_tokenizer(folder, shape.context)
    config, weights = shape.config(), SeededWeights(shape, seed)
    parts = [weights.ends(), *map(weights.layer, range(shape.num_layers))]
    if shape.has_vision:
        config = vision.wrap_config(config)
        parts = [((vision.TEXT_PREFIX + name, values) for name, values in part) for part in parts]
        parts.append(vision.tower(weights))
        (folder / "preprocessor_config.json").write_text(json.dumps(vision.PREPROCESSOR, indent=1))
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    paths = [folder / f"model-{index:05}.safetensors" for index in range(len(parts))]
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(write_safetensors, paths, parts))
    return folder


def write_draft(folder: Path, target: Shape, seed: int = 0) -> Path:
    return _write_small(folder, draft_config(target), draft_tensors(SeededWeights(target, seed)))


def _write_named(folder: Path, name: str) -> Path:
    if family := FAMILIES.get(name):
        _write_small(folder, family.config(), family.tensors(SeededWeights(FAMILY_SHAPE, 0)))
        write_tokenizer(folder, FAMILY_SHAPE.context)
        return folder
    if target := WINDOW_DRAFTS.get(name):
        tensors = window_draft_tensors(SeededWeights(target, 0))
        return _write_small(folder, window_draft_config(target), tensors)
    if name in DRAFTS:
        return write_draft(folder, DRAFTS[name])
    return write_checkpoint(folder, SHAPES[name])


def _write_small(folder: Path, config: dict[str, Any], tensors: Tensors) -> Path:
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    write_safetensors(folder / "model.safetensors", tensors)
    return folder


def write_tokenizer(folder: Path, context: int) -> None:
    """As in K3's own checkpoint, the chat format is code that `--trust-remote-code` loads."""
    settings = {
        "auto_map": _AUTO_MAP,
        "tokenizer_class": "SeededK3Tokenizer",
        "eos_token": END_OF_MESSAGE,
        "pad_token": PAD,
        "model_max_length": context,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer_json()))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=1))
    (folder / "tokenization_k3.py").write_text(_TOKENIZER_CODE)


def write_safetensors(path: Path, tensors: Tensors) -> None:
    """Save floats as bfloat16, which NumPy lacks: it is the upper half of each float32."""
    header, payloads, offset = {}, [], 0
    for name, values in tensors:
        dtype = "U8" if values.dtype == np.uint8 else "BF16"
        kept = values if dtype == "U8" else values.astype("<f4", copy=False).view("<u2")[..., 1::2]
        end = offset + kept.nbytes
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [offset, end]}
        payloads.append(np.ascontiguousarray(kept))
        offset = end
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for payload in payloads:
            file.write(payload.data)

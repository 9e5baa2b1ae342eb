"""A name for a checkpoint's contents, the same wherever its folder is."""

from hashlib import sha256
from pathlib import Path

_FULL_READ_BYTES = 1 << 30
_NUM_SAMPLES = 64
_SAMPLE_BYTES = 4096


def digest_weights(folder: Path) -> str:
    """A large checkpoint is sampled, which finds a fine-tune but maybe not one edited tensor."""
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*.bin"))
    is_small = sum(path.stat().st_size for path in files) <= _FULL_READ_BYTES
    digest = sha256((folder / "config.json").read_bytes())
    for path in files:
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            if is_small:
                while block := file.read(1 << 20):
                    digest.update(block)
            else:
                for sample in range(_NUM_SAMPLES):
                    file.seek(size * sample // _NUM_SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]

"""`k3-mini` with as many tokens as K3, for whatever depends on the size of the vocabulary."""

import json
from dataclasses import replace
from itertools import islice, product
from string import ascii_lowercase

from k3_cpu.checkpoints.shapes import SHAPES
from k3_cpu.checkpoints.store import write_checkpoint
from k3_cpu.checkpoints.vocabulary import CONTROL_TOKENS, control_id

K3_VOCAB_SIZE = 163_840


def write_wide_model(folder):
    """The added tokens are words of four letters. Text is still encoded a byte at a time."""
    write_checkpoint(folder, replace(SHAPES["k3-mini"], vocab_size=K3_VOCAB_SIZE))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token: control_id(token) for token in CONTROL_TOKENS}
    for letters in islice(product(ascii_lowercase, repeat=4), K3_VOCAB_SIZE - len(vocabulary)):
        vocabulary["".join(letters)] = len(vocabulary)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder

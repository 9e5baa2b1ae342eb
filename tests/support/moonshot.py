"""A checkpoint without weights, with Moonshot's tokenizer class over a stand-in vocabulary."""

import base64
import json
import shutil

from k3_cpu.checkpoints.shapes import SHAPES
from k3_cpu.checkpoints.vocabulary import CLOSE, END_OF_MESSAGE, OPEN, SEP
from tests.support.programs import REPOSITORY, unavailable

SAMPLING_DEFAULTS = {"temperature": 0.75, "top_p": 0.5}
_WORDS = ("message", "think", "response", " role", '="', "assistant", " the", '{"', "<|", "é")
_SPECIAL = ("[BOS]", "[EOS]", END_OF_MESSAGE, OPEN, CLOSE, SEP, "[UNK]", "[PAD]")


def write_checkpoint(folder):
    code = REPOSITORY / ".tools" / "moonshot"
    if not (code / "tokenization.py").exists():
        unavailable("Moonshot's tokenizer is not installed: run scripts/setup-test-tools")
    shutil.copytree(code, folder)
    merged = (word.encode()[:end] for word in _WORDS for end in range(2, len(word.encode()) + 1))
    tokens = list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *merged]))
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_text("".join(lines))
    ids = {token: len(tokens) + index for index, token in enumerate(_SPECIAL)}
    added = {i: {"content": t, "special": t not in (OPEN, CLOSE, SEP)} for t, i in ids.items()}
    files = {
        "tokenizer_config.json": {
            "auto_map": {"AutoTokenizer": ["tokenization.TikTokenTokenizer", None]},
            "tokenizer_class": "TikTokenTokenizer",
            "added_tokens_decoder": added,
            "additional_special_tokens": [END_OF_MESSAGE],
            **{f"{name}_token": f"[{name.upper()}]" for name in ("bos", "eos", "unk", "pad")},
        },
        "config.json": SHAPES["k3-mini"].config() | {"vocab_size": len(tokens) + 256},
        "generation_config.json": {"eos_token_id": ids[END_OF_MESSAGE], **SAMPLING_DEFAULTS},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder

"""The seeded checkpoints' tokens: id N below 256 is the byte N, and control tokens follow."""

from typing import Any

OPEN, CLOSE, SEP, END_OF_MESSAGE = "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"
PAD = "<|pad|>"
IMAGE = "<|kimi_image_placeholder|>"
MEDIA = ("<|media_begin|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>")

VOCAB_SIZE = 320
_NAMED = (OPEN, CLOSE, SEP, END_OF_MESSAGE, PAD, IMAGE, *MEDIA)
CONTROL_TOKENS = (*_NAMED, *(f"<|reserved_{i}|>" for i in range(256 + len(_NAMED), VOCAB_SIZE)))
PRINTABLE_IDS = range(32, 127)


def control_id(token: str) -> int:
    return 256 + CONTROL_TOKENS.index(token)


def tokenizer_json() -> dict[str, Any]:
    """A byte-level `tokenizer.json` with no merges, so that text has exactly one encoding."""
    visible = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    alphabet = [chr(byte if byte in visible else next(stand_ins)) for byte in range(256)]
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": control_id(token), "content": token, "special": True, **plain}
            for token in CONTROL_TOKENS
        ],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": {c: i for i, c in enumerate(alphabet)}, "merges": []},
    }

"""JSON Schema's regular expressions in Python's dialect."""

import re
import sys
from functools import cache, lru_cache

import regex  # type: ignore[import-untyped]

_MAX_PROPERTIES = 32  # each becomes up to 700 ranges
_PIECE = re.compile(
    r"\\[pP](?:\{[^}]{1,60}\}|[A-Z])|\\u\{[0-9a-fA-F]{1,6}\}|\\.|\(\?<\w|\[\^\]|[][]"
)


def in_python(pattern: str) -> str:
    """Raises `re.error`. Python lacks `\\p{L}`, `\\u{1F600}`, `(?<name>...)` and `[^]`."""
    is_in_class, num_properties = False, 0

    def translate(match: re.Match[str]) -> str:
        nonlocal is_in_class, num_properties
        piece = match[0]
        if piece in ("[", "]"):
            is_in_class = piece == "["
        elif piece[:2] in (r"\p", r"\P"):
            if (num_properties := num_properties + 1) > _MAX_PROPERTIES:
                raise re.error("too many Unicode properties")
            return _members(piece) if is_in_class else f"[{_members(piece)}]"
        elif piece.startswith(r"\u{"):
            return rf"\U{piece[3:-1]:0>8}"
        elif piece == "[^]":
            was_in_class, is_in_class = is_in_class, False
            return piece if was_in_class else r"[\s\S]"
        elif piece.startswith("(") and not is_in_class:
            return f"(?P{piece[2:]}"
        return piece

    return _PIECE.sub(translate, pattern)


@lru_cache(maxsize=256)
def _members(escape: str) -> str:
    try:
        runs = [match.span() for match in regex.finditer(f"{escape}+", _every_character())]
    except regex.error:
        runs = []
    if not runs:
        raise re.error(f"unknown Unicode property {escape}")
    return "".join(rf"\U{start:08x}-\U{end - 1:08x}" for start, end in runs)


@cache
def _every_character() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))

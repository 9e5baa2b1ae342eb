"""K3's answer as text in which a marker cannot be mistaken for its spelling.

Decoded UTF-8 never holds a surrogate, so surrogates stand for the control tokens, and for the
bytes of the tag between them. A model that writes `<|close|>` as text gets text, and a stop
string never matches inside a tag.
"""

from codecs import getincrementaldecoder
from collections.abc import Mapping, Sequence

OPEN, CLOSE, SEP, END = "\ud800", "\ud801", "\ud802", "\ud803"
SPELLINGS = {"<|open|>": OPEN, "<|close|>": CLOSE, "<|sep|>": SEP, "<|end_of_msg|>": END}

_HIDE = {byte: 0xDC00 + byte for byte in range(256)}
_Utf8Decoder = getincrementaldecoder("utf-8")


def reveal(tag: str) -> str:
    hidden = (bytes([ord(c) - 0xDC00]) if "\udc00" <= c <= "\udcff" else c.encode() for c in tag)
    return b"".join(hidden).decode(errors="replace")


def token_table(tokens: Sequence[str | None], special: Mapping[int, str]) -> list[bytes | str]:
    """Each id's bytes, from a byte-level vocabulary; for a control token, what stands for it."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    to_latin1 = {256 + index: byte for index, byte in enumerate(others)}
    return [
        SPELLINGS.get(special[index], "")
        if index in special
        else (token or "").translate(to_latin1).encode("latin-1", errors="replace")
        for index, token in enumerate(tokens)
    ]


class MarkupDecoder:
    """One answer's tokens, in order."""

    def __init__(self, table: Sequence[bytes | str]) -> None:
        self._table, self._utf8 = table, _Utf8Decoder("replace")
        self._is_in_tag = False

    def decode(self, token_id: int) -> str:
        piece = self._table[token_id] if token_id < len(self._table) else b""
        if isinstance(piece, str):
            self._is_in_tag = piece in (OPEN, CLOSE)
            return self._utf8.decode(b"", final=True) + piece
        if self._is_in_tag:
            return piece.decode("latin-1").translate(_HIDE)
        return self._utf8.decode(piece)

"""A document's bytes and text, decoded in slices so that a large one pauses no stream."""

import codecs
from base64 import urlsafe_b64decode
from collections.abc import Iterable, Iterator
from string import ascii_letters, digits
from urllib.parse import unquote_to_bytes

from gateway.long_text import SLICE_CHARS, join_text

_NOT_BASE64 = bytes(set(range(256)) - set(f"{ascii_letters}{digits}+/-_=".encode()))


def decode_data(data: str) -> bytearray:
    """A data: URL, or base64 alone. Empty if it cannot be decoded."""
    start = (data.find(",") + 1 or len(data)) if data.startswith("data:") else 0
    pieces, content = _unquoted(data, start), bytearray()
    try:
        is_base64 = not start or data.endswith(";base64,", 0, start)
        for piece in _from_base64(pieces) if is_base64 else pieces:
            content += piece
    except ValueError:
        content.clear()
    return content


def plain_text(content: bytearray) -> str:
    """Empty unless it is text, in UTF-8."""

    def decode() -> Iterator[str]:
        starts = range(0, len(content), SLICE_CHARS)
        pieces = (bytes(content[start : start + SLICE_CHARS]) for start in starts)
        return codecs.iterdecode(pieces, "utf-8-sig")

    try:
        text = join_text(decode)
    except UnicodeDecodeError:
        return ""
    return "" if text.startswith("%PDF-") or "\0" in text else text


def _unquoted(data: str, start: int) -> Iterator[bytes]:
    while start < len(data):
        end = start + SLICE_CHARS
        if (escape := data.rfind("%", end - 2, end)) >= 0:
            end = escape
        yield unquote_to_bytes(data[start:end])
        start = end


def _from_base64(pieces: Iterable[bytes]) -> Iterator[bytes]:
    pending = b""
    for piece in pieces:
        pending += piece.translate(None, _NOT_BASE64)
        if b"=" in pending:
            break
        num_whole = len(pending) // 4 * 4
        yield urlsafe_b64decode(pending[:num_whole])
        pending = pending[num_whole:]
    yield urlsafe_b64decode(pending + b"==")

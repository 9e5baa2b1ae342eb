"""Making and encoding a very long string without holding the GIL for all of it.

`str.join` fills its result in one call. One emoji makes every character four bytes wide, so for a
body of 60 MB that call writes 240 MB. Only CPython's C API can fill a string in steps.
"""

from collections.abc import Callable, Iterable, Iterator
from ctypes import PYFUNCTYPE, c_ssize_t, c_uint32, c_void_p, cast, py_object, pythonapi

import numpy as np
from blake3 import blake3

SLICE_CHARS = 1 << 18

# By address: a string may be written only while nothing else refers to it.
_new = PYFUNCTYPE(c_void_p, c_ssize_t, c_uint32)(("PyUnicode_New", pythonapi))
_copy = PYFUNCTYPE(c_ssize_t, c_void_p, c_ssize_t, py_object, c_ssize_t, c_ssize_t)(
    ("PyUnicode_CopyCharacters", pythonapi)
)
_release = PYFUNCTYPE(None, c_void_p)(("Py_DecRef", pythonapi))


def join_text(make_pieces: Callable[[], Iterable[str]]) -> str:
    """The pieces are made twice, to measure and to copy, so that only one is in memory."""
    sizes = [(len(piece), _widest(piece)) for piece in make_pieces()] or [(0, 0)]
    address = _new(sum(length for length, _ in sizes), max(widest for _, widest in sizes))
    try:
        length = 0
        for piece in filter(None, make_pieces()):
            length += _copy(address, length, piece, 0, len(piece))
        text: str = cast(address, py_object).value
        return text
    finally:
        _release(address)


def utf8_slices(text: str) -> Iterator[bytes]:
    for start in range(0, len(text), SLICE_CHARS):
        yield text[start : start + SLICE_CHARS].encode(errors="replace")


def digest_text(text: str) -> bytes:
    hasher = blake3()
    for piece in utf8_slices(text):
        hasher.update(piece)
    return hasher.digest()


def _widest(text: str) -> int:
    """A code point that needs as many bits as any in `text`."""
    if text.isascii():
        return 0
    return int(np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4").max())

"""Parsing a large JSON text in calls that are each short.

A parser holds the GIL until it returns, and so pauses every stream. Here numpy, which does not hold
it, finds where the text can be cut, and orjson reads and checks each slice.
"""

import gc
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from gateway.long_text import join_text, utf8_slices

Text = bytes | bytearray

_WHOLE_BYTES = 2 << 20  # at most tens of milliseconds, whatever it holds
_SLICE_BYTES = 1 << 18
_MAX_INNER_DEPTH = 254  # the most that orjson writes
_SPACE = b" \t\r\n"
# An escaped backslash, a surrogate pair, or (in the group) half of one.
_SURROGATES = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f]\w\w)", re.IGNORECASE)
# The end of a string's slice, if the next slice may hold the rest of that character.
_UNFINISHED = re.compile(
    rb"(\\ud[89ab]\w\w)?(\\.{0,5}|[\xc0-\xff][\x80-\xbf]{0,2})?\Z", re.IGNORECASE | re.DOTALL
)
_LONGEST_CHARACTER_BYTES = len(rb"\ud83d\ude00")


def count_bytes(data: Text, wanted: bytes) -> int:
    """How many of `data` are one of `wanted`."""
    codes = np.frombuffer(data, np.uint8)
    slices = (codes[start : start + _SLICE_BYTES] for start in range(0, len(data), _SLICE_BYTES))
    return sum(int(np.count_nonzero(each == code)) for each in slices for code in wanted)


class TooDeep(ValueError):
    """The text's arrays and objects are nested too far."""


def load_json(data: Text, max_depth: int) -> Any:
    """Raises ValueError. Half of a surrogate pair is read as U+FFFD."""
    if len(data) > _WHOLE_BYTES:
        return SlicedParser(data, max_depth).parse()
    value = _load(data)
    if len(data) < _SLICE_BYTES or count_bytes(data, b"[{") > max_depth:
        level = [value]
        for _ in range(max_depth):
            if not (level := gc.get_referents(*level)):  # the members of the containers among them
                break
        if any(type(each) in (dict, list) for each in level):
            raise TooDeep
    return value


def load_json_string(text: str) -> Any:
    """For JSON inside a string, such as a call's arguments. Raises ValueError."""
    data = bytearray()
    for piece in utf8_slices(text):
        data += piece
    return load_json(data, _MAX_INNER_DEPTH)


class SlicedParser:
    """Reads one text, on any thread. Its result is that of one call on the whole.

    A value that is longer than a slice is a string, which is cut between characters, or a
    container, which is cut at its own commas. Every other byte is checked by orjson.
    """

    def __init__(self, data: Text, max_depth: int, slice_bytes: int = _SLICE_BYTES) -> None:
        self._data, self._slice_bytes = data, slice_bytes
        separators = _find_separators(data, max_depth, slice_bytes)
        self._commas, self._comma_depths, self._colons = separators

    def parse(self) -> Any:
        return self._value(0, len(self._data), 0)

    def _value(self, start: int, end: int, depth: int) -> Any:
        start, end = self._strip(start, end)
        if end - start <= self._slice_bytes:
            return self._load(start, end)
        match bytes((self._data[start], self._data[end - 1])):
            case b'""':
                return join_text(lambda: self._string_slices(start + 1, end - 1))
            case b"[]":
                return self._array(start + 1, end - 1, depth + 1)
            case b"{}":
                return self._object(start + 1, end - 1, depth + 1)
        raise _malformed("a value that is not closed, or a number that is too long", start)

    def _array(self, start: int, end: int, depth: int) -> list[Any]:
        items = []
        for first, last in self._runs(start, end, depth):
            if last - first <= self._slice_bytes:
                items += self._load(first, last, b"[]")
            else:
                items.append(self._value(first, last, depth))
        return items

    def _object(self, start: int, end: int, depth: int) -> dict[str, Any]:
        members = {}
        for first, last in self._runs(start, end, depth):
            if last - first <= self._slice_bytes:
                members.update(self._load(first, last, b"{}"))
                continue
            place = self._colons.searchsorted(first)
            colon = int(self._colons[place]) if place < len(self._colons) else last
            if colon >= last or not isinstance(key := self._value(first, colon, depth), str):
                raise _malformed("expected a string and a colon", first)
            members[key] = self._value(colon + 1, last, depth)
        return members

    def _runs(self, start: int, end: int, depth: int) -> Iterator[tuple[int, int]]:
        """A container's members: as many at a time as fit a slice, or else one."""
        inside = slice(*self._commas.searchsorted((start, end)))
        ends = np.append(self._commas[inside][self._comma_depths[inside] == depth], end)
        place = 0
        while place < len(ends):
            place = max(place, int(ends.searchsorted(start + self._slice_bytes, "right")) - 1)
            first, last = self._strip(start, int(ends[place]))
            if first < last:
                yield first, last
            elif len(ends) > 1:
                raise _malformed("a comma with no value beside it", first)
            start, place = int(ends[place]) + 1, place + 1

    def _string_slices(self, start: int, end: int) -> Iterator[str]:
        while end - start > self._slice_bytes:
            text = _without_escaped_marks(self._data[start : start + self._slice_bytes])
            unfinished = _UNFINISHED.search(text, len(text) - _LONGEST_CHARACTER_BYTES)
            assert unfinished
            yield self._load(start, start := start + unfinished.start(), b'""')
        yield self._load(start, end, b'""')

    def _strip(self, start: int, end: int) -> tuple[int, int]:
        data, step = self._data, self._slice_bytes
        while start < end and data[start] in _SPACE:
            text = data[start : min(start + step, end)]
            start += len(text) - len(text.lstrip(_SPACE))
        while start < end and data[end - 1] in _SPACE:
            text = data[max(start, end - step) : end]
            end -= len(text) - len(text.rstrip(_SPACE))
        return start, end

    def _load(self, start: int, end: int, brackets: bytes = b"") -> Any:
        try:
            return _load(brackets[:1] + self._data[start:end] + brackets[1:])
        except orjson.JSONDecodeError as error:
            offset = len(error.doc[: error.pos].encode()) - len(brackets[:1])
            raise _malformed(error.msg, start + max(offset, 0)) from None


def _find_separators(data: Text, max_depth: int, slice_bytes: int) -> tuple[NDArray[np.int64], ...]:
    """Outside of strings: the commas' places, their depths, and the colons' places."""
    commas, depths, colons = [], [], []
    depth, num_spare_colons, is_in_string, is_escaped = 0, 0, False, False
    for start in range(0, len(data), slice_bytes):
        text = data[start : start + slice_bytes]
        text = _without_escaped_marks(b"_" + text[1:] if is_escaped else text)
        is_escaped = text.endswith(b"\\")
        if is_in_string and b'"' not in text:
            continue
        codes = np.frombuffer(text, np.uint8)
        is_outside = np.logical_xor.accumulate(codes == ord('"')) == is_in_string
        opens, closes, is_comma, is_colon = (
            np.isin(codes, list(marks), kind="sort") & is_outside
            for marks in (b"[{", b"]}", b",", b":")
        )
        levels = depth + np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
        if levels.max() > max_depth:
            raise TooDeep
        commas.append(start + np.flatnonzero(is_comma))
        depths.append(levels[is_comma])
        colons.append(start + np.flatnonzero(is_colon))
        depth, is_in_string = int(levels[-1]), not is_outside[-1]
        # So that a limit on commas and brackets also bounds the memory here.
        num_spare_colons += int(np.count_nonzero(opens | is_comma)) - len(colons[-1])
        if num_spare_colons < 0:
            raise _malformed("more colons than members", start + len(text))
    return np.concatenate(commas), np.concatenate(depths), np.concatenate(colons)


def _without_escaped_marks(text: Text) -> Text:
    """Of the same length. Each quote left is a string's edge, and each backslash an escape."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text


def _malformed(problem: str, place: int) -> ValueError:
    return ValueError(f"{problem}: near byte {place}")


def _load(data: Text) -> Any:
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        if "depth" in error.msg or "recursion" in error.msg:
            raise TooDeep from None
        if "surrogate" not in error.msg:
            raise
    # JavaScript clients cut tool output in the middle of an emoji, and then send it every turn.
    return orjson.loads(_SURROGATES.sub(lambda m: rb"\ufffd" if m[1] else m[0], data))

"""Counting what a protobuf message holds, before it is parsed.

Protobuf parses in one call that holds the GIL, and has no limit on counts. One byte can become a
number and two an object, so a few megabytes would pause every stream for tenths of a second.
"""

import asyncio
from collections.abc import Iterator
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError

MAX_VALUES, MAX_ENTRIES = 1 << 21, 1 << 17
"""A value is any field or number. An entry is a nested message, a map's pair, or a listed text."""
# A message this short cannot be over either limit.
_SHORT_BYTES = 2 * MAX_ENTRIES
# The loop runs after so many fields, or bytes of numbers: about a millisecond.
_SLICE_FIELDS, _SLICE_BYTES = 1024, 1 << 19
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 3: 0, 4: 0, 5: 4}  # by wire type; 3 and 4 enclose a group
_CONTINUING_BYTES = bytes(range(0x80, 0x100))
_TEXTS = (FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES)


async def check_counts(data: bytes, descriptor: Any, max_values: int = MAX_VALUES) -> None:
    """Raises DecodeError, which names the field that passed a limit."""
    if len(data) <= _SHORT_BYTES:
        return
    num_values = num_entries = 0
    for index, (name, count, is_entry) in enumerate(_walk(data, 0, len(data), descriptor), 1):
        num_values, num_entries = num_values + count, num_entries + is_entry
        if num_values > max_values:
            raise DecodeError(f"{name}: the message is over the limit of {max_values} values")
        if num_entries > MAX_ENTRIES:
            raise DecodeError(f"{name}: the message is over the limit of {MAX_ENTRIES} entries")
        if count > _SLICE_FIELDS or index % _SLICE_FIELDS == 0:
            await asyncio.sleep(0)


def _walk(data: bytes, at: int, end: int, descriptor: Any) -> Iterator[tuple[str, int, bool]]:
    """Each field's name and values, and whether it is an entry. A long list comes in slices."""
    while at < end:
        tag, at = _read_varint(data, at, end)
        field, wire_type = descriptor.fields_by_number.get(tag >> 3), tag & 7
        name = field.name if field else f"field {tag >> 3}"
        if wire_type != _DELIMITED:
            at = _skip_number(data, at, end, wire_type)
            yield name, 1, False
            continue
        length, start = _read_varint(data, at, end)
        if (at := start + length) > end:
            raise DecodeError(f"{name}: the message is cut short")
        is_listed = bool(field and field.is_repeated)
        if field and field.message_type:
            yield name, 1, True
            yield from _walk(data, start, at, field.message_type)
        elif is_listed and length and field.type not in _TEXTS:
            for first in range(start, at, _SLICE_BYTES):
                numbers = data[first : min(first + _SLICE_BYTES, at)]
                yield name, len(numbers.translate(None, _CONTINUING_BYTES)) or 1, False
        else:
            yield name, 1, is_listed


def _skip_number(data: bytes, at: int, end: int, wire_type: int) -> int:
    if wire_type == _VARINT:
        return _read_varint(data, at, end)[1]
    if wire_type not in _FIXED_BYTES:
        raise DecodeError("the message is not protobuf")
    return at + _FIXED_BYTES[wire_type]


def _read_varint(data: bytes, at: int, end: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for index, byte in enumerate(data[at : min(at + 10, end)]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError("the message is not protobuf")

"""The JSON values in a file, an archive or a folder, each with the place it came from."""

import bz2
import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from cluster_api.errors import UserError

_DECOMPRESSORS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"\xfd7zXZ": lzma.decompress,
    b"BZh": bz2.decompress,
}
_DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    lzma.LZMAError,
    zlib.error,
    tarfile.TarError,
    zipfile.BadZipFile,
)
_TRACE_NAME = re.compile(r"[^.].*\.(jsonl?|ndjson|tar|tgz|zip)(\.(gz|xz|bz2))?", re.IGNORECASE)
# Files that were joined keep a BOM in the middle.
_GAP = re.compile(r"[\s\ufeff]*")
_GAP_IN_ARRAY = re.compile(r"[\s,]*")


class TraceRow(NamedTuple):
    file: str
    line: int
    value: Any

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.file}, line {self.line}: {problem}")


def read_rows(path: Path) -> Iterator[TraceRow]:
    """Files come in the order of their names. Raises UserError."""
    files = [path]
    if path.is_dir():
        files = sorted(f for f in path.rglob("*") if f.is_file() and _is_trace_name(f.name))
    for file in files:
        try:
            data = file.read_bytes()
        except OSError as error:
            raise UserError(f"cannot read {file}: {error.strerror}") from None
        yield from _rows_in(str(file), data)


def _is_trace_name(name: str) -> bool:
    return bool(_TRACE_NAME.fullmatch(PurePath(name).name))


def _rows_in(name: str, data: bytes) -> Iterator[TraceRow]:
    try:
        for magic, decompress in _DECOMPRESSORS.items():
            if data.startswith(magic):
                data = decompress(data)
        members = _list_members(data)
    except _DAMAGE as error:
        raise UserError(f"{name} is damaged or cut short: {error}") from None
    if members is None:
        yield from _parse(name, data.decode(json.detect_encoding(data), errors="replace"))
        return
    for member in sorted(filter(_is_trace_name, members), key=PurePath):
        yield from _rows_in(f"{name}/{PurePath(member)}", members[member])


def _list_members(data: bytes) -> dict[str, bytes] | None:
    """None unless it is an archive."""
    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as zipped:
            return {name: zipped.read(name) for name in zipped.namelist()}
    if data[257:262] == b"ustar":
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            files = ((each.name, tar.extractfile(each)) for each in tar if each.isfile())
            return {name: file.read() for name, file in files if file}
    return None


def _parse(name: str, text: str) -> Iterator[TraceRow]:
    """Values one after another, on any number of lines each, or as the items of an array."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    decoder = json.JSONDecoder()
    start, end, line, gap = 0, 0, 1, _GAP
    while (skipped := gap.match(text, end)) and skipped.end() < len(text):
        line += text.count("\n", start, skipped.end())
        start = skipped.end()
        if text[start] == ("[" if gap is _GAP else "]"):
            end, gap = start + 1, _GAP_IN_ARRAY if gap is _GAP else _GAP
            continue
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise TraceRow(name, line, None).error(f"not JSON ({error.msg}: {where})") from None
        except (ValueError, RecursionError) as error:
            raise TraceRow(name, line, None).error(f"not JSON ({error})") from None
        yield TraceRow(name, line, value)
    if gap is _GAP_IN_ARRAY:
        raise TraceRow(name, line, None).error("the file ends inside an array")

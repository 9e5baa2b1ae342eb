"""The text of the documents in a conversation."""

import asyncio
import base64
import sys
from asyncio.subprocess import DEVNULL, PIPE
from hashlib import sha256
from pathlib import Path
from urllib.parse import unquote_to_bytes

from cachetools import LRUCache

from gateway.conversation import Message, notice, parts_of

_CACHE_CHARS = 64 << 20
_ENTRY_CHARS = 200
_UNREADABLE = "which was not sent as UTF-8 text or as a PDF with text"
_PDF_PROGRAM = str(Path(__file__).with_name("pdf_text.py"))


class DocumentReader:
    """Owns the text of recent documents, which come again every turn. It reads one PDF at a time.

    Only the event loop calls it. Tenants share no entry: the time taken would tell of another's.
    """

    def __init__(self) -> None:
        self._texts = LRUCache[tuple[str, bytes], tuple[str, bool]](_CACHE_CHARS, _size_of)
        self._turn = asyncio.Lock()

    async def read(self, messages: list[Message], tenant: str, ignored: set[str]) -> None:
        """Turns each `document` part into text, or into a notice that is named in `ignored`."""
        for part in parts_of(messages, "document"):
            kind, name, data = part.pop("kind"), part.pop("name"), part.pop("data")
            text, is_pdf = await self._text_of(data, tenant)
            if is_pdf:
                ignored.add(f"{kind}.images")
            if text.strip():
                part.update(type="text", text=f"{name}\n{text}" if name else text)
            else:
                ignored.add(kind)
                part.update(notice(f"{name or 'a document'}, {_UNREADABLE}"))

    async def _text_of(self, data: str, tenant: str) -> tuple[str, bool]:
        """Also whether the text is a PDF's."""
        key = tenant, await asyncio.to_thread(lambda: sha256(data.encode()).digest())
        if (found := self._texts.get(key)) is None:
            content, text = await asyncio.to_thread(_decode, data), ""
            if b"%PDF-" in content[:1024]:
                async with self._turn:
                    text = await _extract(content)
            found = (text, True) if text.strip() else (_plain_text(content), False)
            if _size_of(found) <= _CACHE_CHARS:
                self._texts[key] = found
        return found


def _size_of(entry: tuple[str, bool]) -> int:
    return len(entry[0]) + _ENTRY_CHARS


async def _extract(pdf: bytes) -> str:
    """Empty if it is damaged, locked, or over the program's limits."""
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-P", _PDF_PROGRAM, stdin=PIPE, stdout=PIPE, stderr=DEVNULL
    )
    try:
        text, _ = await child.communicate(pdf)
    finally:
        if child.returncode is None:  # the client has left
            child.kill()
    return text.decode() if child.returncode == 0 else ""


def _decode(data: str) -> bytes:
    """A data: URL, or base64 alone."""
    header, _, payload = data.partition(",") if data.startswith("data:") else (";base64", "", data)
    if not header.endswith(";base64"):
        return unquote_to_bytes(payload)
    try:
        return base64.urlsafe_b64decode(unquote_to_bytes(payload) + b"==")
    except ValueError:
        return b""


def _plain_text(content: bytes) -> str:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return ""
    return "" if text.startswith("%PDF-") or "\0" in text else text

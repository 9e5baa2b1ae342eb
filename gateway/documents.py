"""The text of the documents in a conversation."""

import asyncio
import sys
from asyncio.subprocess import DEVNULL, PIPE
from pathlib import Path

from cachetools import LRUCache

from gateway.conversation import Message, notice, parts_of
from gateway.data_urls import decode_data, plain_text
from gateway.long_text import digest_text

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
        key = tenant, await asyncio.to_thread(digest_text, data)
        if (found := self._texts.get(key)) is None:
            content, text = await asyncio.to_thread(decode_data, data), ""
            if b"%PDF-" in content[:1024]:
                async with self._turn:
                    text = await _extract(content)
            if not (is_pdf := bool(text.strip())):
                text = await asyncio.to_thread(plain_text, content)
            found = text, is_pdf
            if _size_of(found) <= _CACHE_CHARS:
                self._texts[key] = found
        return found


def _size_of(entry: tuple[str, bool]) -> int:
    return len(entry[0]) + _ENTRY_CHARS


async def _extract(pdf: bytearray) -> str:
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

"""The text of the documents in a conversation."""

import asyncio
import base64
import sys
from asyncio.subprocess import DEVNULL, PIPE
from hashlib import sha256
from pathlib import Path

from cachetools import LRUCache

from gateway.conversation import Message, notice, parts_of

_CACHE_CHARS = 64 << 20
_ENTRY_CHARS = 200
_PDF_PROGRAM = str(Path(__file__).with_name("pdf_text.py"))


class DocumentReader:
    """Owns the text of recent PDFs, which come again with every turn. It reads one at a time.

    Only the event loop calls it. Tenants share no entry: the time taken would tell of another's.
    """

    def __init__(self) -> None:
        self._texts = LRUCache[bytes, str](_CACHE_CHARS, lambda text: len(text) + _ENTRY_CHARS)
        self._turn = asyncio.Lock()

    async def read(self, messages: list[Message], tenant: str, ignored: set[str]) -> None:
        """Turns each `document` part into text, or into a notice that is named in `ignored`."""
        for part in parts_of(messages, "document"):
            kind, name, data = part.pop("kind"), part.pop("name"), part.pop("data")
            content = await asyncio.to_thread(_decode, data)
            if b"%PDF-" in content[:1024]:
                text = await self._pdf_text(content, tenant)
                if text.strip():
                    ignored.add(f"{kind}.images")
            else:
                text = _plain_text(content)
            if text.strip():
                part.update(type="text", text=f"{name}\n{text}" if name else text)
            else:
                ignored.add(kind)
                part.update(notice(f"{name or 'a document'}, which has no text that can be read"))

    async def _pdf_text(self, content: bytes, tenant: str) -> str:
        key = sha256(tenant.encode()).digest() + sha256(content).digest()
        if (text := self._texts.get(key)) is None:
            async with self._turn:
                text = self._texts[key] = await _extract(content)
        return text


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
    """Base64, alone or in a data: URL."""
    try:
        return base64.b64decode(data.rpartition(",")[2] + "==")
    except ValueError:
        return b""


def _plain_text(content: bytes) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return ""

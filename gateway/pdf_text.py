"""A program that reads a PDF from its input, and writes the text of its pages.

A small PDF can ask for any amount of time and memory, so it gets a process with limits.
"""

import io
import resource
import sys

from pypdf import PdfReader

_MAX_CPU_SECONDS = 30
_MAX_MEMORY_BYTES = 1 << 30
_MAX_TEXT_BYTES = 8 << 20  # twice K3's context


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (_MAX_CPU_SECONDS, _MAX_CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    pages = PdfReader(io.BytesIO(sys.stdin.buffer.read())).pages
    text = "\n\n".join(page.extract_text() for page in pages).encode(errors="replace")
    if len(text) > _MAX_TEXT_BYTES:
        sys.exit("too much text")
    sys.stdout.buffer.write(text)


if __name__ == "__main__":
    main()

"""Workers' addresses in a file that a launcher keeps."""

import asyncio
import logging
import re
from collections.abc import Callable
from pathlib import Path

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_ADDRESS = re.compile(r"\S+:\d{1,5}")


def parse_addresses(text: str) -> set[str]:
    """One HOST:PORT a line; `#` starts a comment. Raises ValueError."""
    lines = [line.partition("#")[0].strip() for line in text.splitlines()]
    for number, line in enumerate(lines, 1):
        if line and not _ADDRESS.fullmatch(line):
            raise ValueError(f"line {number} is not HOST:PORT")
    return set(filter(None, lines))


async def follow_file(path: Path, update: Callable[[set[str]], None]) -> None:
    problem = None
    while True:
        try:
            update(parse_addresses(await asyncio.to_thread(path.read_text, "utf-8-sig")))
            problem = None
        except (OSError, ValueError) as error:
            if str(error) != problem:
                logger.warning("keeping the known workers: cannot read %s: %s", path, error)
            problem = str(error)
        await asyncio.sleep(_POLL_SECONDS)

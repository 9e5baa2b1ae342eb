"""The four files of a comparison. Each is replaced whole, so a kill leaves the last good one."""

import asyncio
import tarfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from benchmarks.compare.table import plot_results, render_table

_LOG_SECONDS = 10


class Output:
    def __init__(self, folder: Path, logs: Path) -> None:
        self._folder, self._logs = folder, logs
        self._archiving = threading.Lock()

    def save(self, results: dict[str, Any]) -> None:
        with self._replacing("results.json") as path:
            path.write_bytes(orjson.dumps(results, option=orjson.OPT_SERIALIZE_NUMPY))
        with self._replacing("results.md") as path:
            path.write_text(render_table(results))

    def plot(self, results: dict[str, Any]) -> None:
        with self._replacing("results.png") as path:
            plot_results(results, path)

    def save_logs(self) -> None:
        with (
            self._archiving,
            self._replacing("logs.tar.gz") as path,
            tarfile.open(path, "w:gz", compresslevel=3) as archive,
        ):
            archive.add(self._logs, "logs")

    async def keep_saving_logs(self) -> None:
        while True:
            await asyncio.sleep(_LOG_SECONDS)
            await asyncio.to_thread(self.save_logs)

    @contextmanager
    def _replacing(self, name: str) -> Iterator[Path]:
        pending = self._folder / f"pending-{name}"
        yield pending
        pending.replace(self._folder / name)

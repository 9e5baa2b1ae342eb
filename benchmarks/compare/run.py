"""Starts the systems in waves that fit the machine, and measures one row at a time."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import numpy as np

from baton.bench.workload import Session
from benchmarks.compare.parts import PARTS, Row, warm_up
from benchmarks.compare.processes import stop_all
from benchmarks.compare.sizes import Sizes
from benchmarks.compare.systems import System
from benchmarks.compare.table import render_table


def pack(systems: Sequence[System], max_engines: int) -> list[list[System]]:
    """Each system joins the first wave with room. One that is too large has a wave to itself."""
    waves: list[list[System]] = []
    for system in systems:
        for wave in waves:
            if sum(each.num_engines for each in (*wave, system)) <= max_engines:
                wave.append(system)
                break
        else:
            waves.append([system])
    return waves


class Comparison:
    def __init__(
        self, sizes: Sizes, sessions: Sequence[Session], out: Path, about: dict[str, Any]
    ) -> None:
        self._sizes, self._sessions, self._out = sizes, sessions, out
        self._started_at = time.monotonic()
        self.results: dict[str, Any] = {**about, "rows": {}, "seconds": {}, "errors": {}}

    async def measure(self, wave: Sequence[System], parts: Sequence[str], start_seconds: float):
        try:
            async with AsyncExitStack() as stack:
                rows: dict[str, Row] = {}
                starts = (self._start(system, start_seconds, stack) for system in wave)
                for started in await asyncio.gather(*starts):
                    rows |= started
                for part in parts:
                    limit_seconds = getattr(self._sizes, f"{part}_seconds")
                    for name, row in rows.items():
                        async with self._step(f"{name}: {part}", limit_seconds):
                            row.system.check()
                            await PARTS[part](row)
        finally:
            stop_all([process for system in wave for process in system.processes])

    async def _start(self, system: System, seconds: float, stack: AsyncExitStack) -> dict[str, Row]:
        endpoints, rows = {}, {}
        async with self._step(f"{system.name}: start", seconds):
            endpoints = await system.start()
        if not endpoints:
            stop_all(system.processes)
        for name, endpoint in endpoints.items():
            await stack.enter_async_context(endpoint)
            # Rows of one system share its cache, so each draws text of its own.
            random = np.random.default_rng(list(name.encode()))
            row = rows[name] = Row(system, endpoint, self._sizes, self._sessions, random)
            self.results["rows"][name] = {"samples": row.samples, "details": row.details}
            async with self._step(f"{name}: warm-up", self._sizes.warm_up_seconds):
                await warm_up(row)
        # One that could not answer at all would only use up its time limits.
        return {name: row for name, row in rows.items() if "fixed_answer" in row.details}

    @asynccontextmanager
    async def _step(self, name: str, limit_seconds: float) -> AsyncIterator[None]:
        """Notes a failure and carries on. The results are saved however it ends."""
        began, problem = time.monotonic(), "interrupted"
        try:
            async with asyncio.timeout(limit_seconds):
                yield
            problem = ""
        except TimeoutError:
            problem = f"stopped at its limit of {limit_seconds:g} s"
        except Exception as error:
            first = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            problem = f"{type(first).__name__}: {first}"
        finally:
            now = time.monotonic()
            self.results["seconds"][name] = round(now - began, 1)
            if problem:
                self.results["errors"][name] = problem
            at = now - self._started_at
            print(f"[{at:4.0f} s] {name}, {now - began:.1f} s {problem}", flush=True)
            self.save()

    def save(self) -> None:
        pending = self._out / "results.tmp"
        pending.write_text(json.dumps(self.results))
        pending.replace(self._out / "results.json")
        (self._out / "results.md").write_text(render_table(self.results))

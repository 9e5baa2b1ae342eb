"""Starts the systems in waves that fit the machine, and measures one row at a time."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from baton.bench.workload import Session
from benchmarks.compare.cluster import Baton
from benchmarks.compare.fleet import burst, fleet, verify
from benchmarks.compare.kernels import kernels
from benchmarks.compare.output import Output
from benchmarks.compare.parts import Row, chat, cold, delay, streams, warm, warm_up
from benchmarks.compare.processes import stop_all
from benchmarks.compare.sizes import Sizes
from benchmarks.compare.systems import System

PARTS = ("fleet", "burst", "cold", "warm", "chat", "delay", "streams", "verify", "kernels")
_LONE_PARTS = {part.__name__: part for part in (cold, warm, chat, delay, streams, verify, kernels)}
_SPARE_SECONDS = 30


@dataclass(frozen=True)
class Measurement:
    name: str
    limit_seconds: float
    take: Callable[[Row], Awaitable[None]]


def plan(parts: Sequence[str], sizes: Sizes) -> Iterator[Measurement]:
    """Every load has its first run before any has its second."""
    for part in parts:
        if part == "fleet":
            limit = sizes.prime_seconds + sizes.idle_seconds + sizes.fleet_seconds + _SPARE_SECONDS
            for run in range(1, sizes.runs + 1):
                for load in sizes.loads:
                    take = partial(fleet, load=load, run=run)
                    yield Measurement(f"fleet of {load}, run {run}", limit, take)
        elif part == "burst":
            limit = sizes.burst_seconds + _SPARE_SECONDS
            for run in range(1, sizes.burst_runs + 1):
                yield Measurement(f"burst, run {run}", limit, partial(burst, run=run))
        else:
            yield Measurement(part, getattr(sizes, f"{part}_seconds"), _LONE_PARTS[part])


def pack(systems: Sequence[System], fits: Callable[[list[System]], bool]) -> list[list[System]]:
    """Each system joins the first wave with room. One that is too large has a wave to itself."""
    waves: list[list[System]] = []
    for system in systems:
        for wave in waves:
            if fits([*wave, system]):
                wave.append(system)
                break
        else:
            waves.append([system])
    return waves


class Comparison:
    """The systems of a wave start together, and then take turns to be measured."""

    def __init__(self, sessions: Sequence[Session], output: Output, about: dict[str, Any]) -> None:
        self._sessions, self._output = sessions, output
        self._started_at = time.monotonic()
        self._turn = asyncio.Lock()
        self._starting: set[str] = set()
        self.results: dict[str, Any] = {
            "notes": [],
            "rows": {},
            "seconds": {},
            "errors": {},
            **about,
        }

    async def measure(
        self,
        wave: Sequence[System],
        start_seconds: float,
        wait_seconds: float = 0,
    ) -> None:
        """A system that is ready waits up to `wait_seconds` for the others to have started."""
        self._starting = {system.name for system in wave}
        may_begin = asyncio.Event()

        async def run(system: System) -> None:
            async with AsyncExitStack() as stack:
                rows = await self._start(system, start_seconds, stack)
                self._starting.remove(system.name)
                if not self._starting:
                    may_begin.set()
                elif rows:
                    asyncio.get_running_loop().call_later(wait_seconds, may_begin.set)
                await may_begin.wait()
                for measurement in plan(system.setup.parts, system.setup.sizes):
                    for name, row in rows.items():
                        if measurement.take is verify and (
                            row.index or not isinstance(system, Baton)
                        ):
                            continue
                        async with self._turn:
                            await self._take(measurement, name, row)

        try:
            async with asyncio.TaskGroup() as tasks:
                for system in wave:
                    tasks.create_task(run(system))
        finally:
            self._output.save(self.results)
            stop_all([process for system in wave for process in system.processes])

    async def _start(self, system: System, seconds: float, stack: AsyncExitStack) -> dict[str, Row]:
        endpoints, rows, sizes = {}, {}, system.setup.sizes
        async with self._step(f"{system.name}: start", seconds):
            endpoints = await system.start()
        for index, (name, endpoint) in enumerate(endpoints.items()):
            await stack.enter_async_context(endpoint)
            random = np.random.default_rng(1 + index)
            row = Row(system, endpoint, sizes, self._sessions, index, random)
            self.results["rows"][name] = {"samples": row.samples, "details": row.details}
            async with self._step(f"{name}: warm-up", sizes.warm_up_seconds):
                await warm_up(row)
            # One that could not answer at all would only use up its time limits.
            if "fixed_answer" in row.details:
                rows[name] = row
        if not rows:
            await asyncio.to_thread(stop_all, system.processes)
        return rows

    async def _take(self, measurement: Measurement, name: str, row: Row) -> None:
        step, system, notes = f"{name}: {measurement.name}", row.system, self.results["notes"]
        if self._starting:
            notes.append(f"{step} began while {', '.join(sorted(self._starting))} was starting.")
        async with self._step(step, measurement.limit_seconds):
            system.check()
            await measurement.take(row)
        async with self._step(f"{step}, afterwards", row.sizes.idle_seconds + _SPARE_SECONDS):
            self._output.plot(self.results)
            if not await system.await_idle():
                notes.append(f"{step} left the system busy: {await system.count()}")
            state = await system.inspect()
            row.details.setdefault("after", {})[measurement.name] = state
            if "num_departures" in state:
                row.samples["departures"] = [state["num_departures"]]
            if problems := state.get("problems"):
                raise RuntimeError("; ".join(problems))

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
            self._output.save(self.results)

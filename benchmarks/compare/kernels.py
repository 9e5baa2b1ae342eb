"""How long the GPU's kernels run for a turn: the floor under its time to the first token."""

import asyncio
import json
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.compare.parts import Row

TIMER_FLAG = "--worker-extension-cls=benchmarks.compare.kernel_timer.Extension"
_TIMER_FOLDER = "KERNEL_TIMER_FOLDER"
_REPEATS = 2
_POLL_SECONDS = 0.02


def timer_environment(folder: Path) -> dict[str, str]:
    """The benchmarks are not installed, and Baton's workers ignore the working directory."""
    paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
    return {_TIMER_FOLDER: str(folder), "PYTHONPATH": os.pathsep.join(filter(None, paths))}


async def kernels(row: Row) -> None:
    """Turns as in `warm`, of one token each. The profiler slows later launches, so it goes last."""
    for length in row.sizes.warm_tokens:
        prompt = row.draw(length)
        for num_new, repeat in product(row.sizes.new_tokens, range(_REPEATS)):
            if not repeat:  # the turn before, which leaves the state at an answer's end
                reply = await row.ask(prompt)
            prompt = row.next_turn(prompt, reply, num_new)
            async with profiled(row, f"kernel_ms/{length}/{num_new}"):
                reply = await row.ask(prompt, 1)


@asynccontextmanager
async def profiled(row: Row, measure: str) -> AsyncIterator[None]:
    """Records the time in which any kernel ran, added up over the system's engines."""
    engines = list(Path(row.system.setup.environment[_TIMER_FOLDER]).iterdir())
    await _toggle(engines)
    try:
        yield
    finally:
        profiles = await _toggle(engines)
    row.record(measure, sum(profile["ms"] for profile in profiles))
    row.details.setdefault("kernels", {})[measure] = profiles


async def _toggle(engines: list[Path]) -> list[dict[str, Any]]:
    for path in engines:
        path.unlink()
        os.kill(int(path.name), signal.SIGUSR2)
    while not all(path.exists() for path in engines):
        await asyncio.sleep(_POLL_SECONDS)
    return [json.loads(path.read_text()) for path in engines]

"""A replay from the command line: progress, Ctrl-C and the files that it leaves."""

import asyncio
import json
import signal
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import uvloop
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from baton.bench.replay import TraceReplay
from baton.bench.report import render
from baton.bench.summary import BenchTargets, summarise
from baton.bench.workload import Session, limit
from cluster_api.errors import UserError

_REFRESH_SECONDS = 0.5
_LINE_SECONDS = 5


@dataclass
class Run:
    replay: TraceReplay
    sessions: Sequence[Session]
    targets: BenchTargets
    concurrency: int | None
    max_seconds: float | None
    out: Path | None
    about: dict[str, Any]
    """Copied into the JSON."""

    def execute(self, as_json: bool) -> bool:
        """Whether it ran to its end, and every turn was answered. Raises UserError."""
        if self.out:
            with _writing_in(self.out):
                self.out.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self.out).close()
        self._console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
        self._is_interrupted = True
        uvloop.run(self._play())
        replay = self.replay
        if not replay.results:
            raise UserError("no turn ended in time: try a smaller --scale, or fewer --sessions")
        summary = summarise(replay.results, replay.seconds, self.targets)
        is_ok = not (summary.num_failed or self._is_interrupted)
        result = {
            "ok": is_ok,
            "interrupted": self._is_interrupted,
            "url": replay.endpoint.public_url,
            "model": replay.endpoint.model,
            "seed": replay.seed,
            **self.about,
            **asdict(summary),
        }
        if as_json:
            print(json.dumps(result))
        else:
            Console().print(render(summary))
        if self.out:
            self._write(self.out, result)
        return is_ok

    async def _play(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            async with self.replay.endpoint as endpoint:
                sessions = self._fit(await endpoint.find_model())
                progress = asyncio.create_task(self._show_progress(_count_turns(sessions)))
                try:
                    await self.replay.run(sessions, self.concurrency, self.max_seconds)
                    self._is_interrupted = False
                finally:
                    progress.cancel()

    def _fit(self, context_tokens: int | None) -> list[Session]:
        sessions = limit(self.sessions, max_tokens=context_tokens)
        if not sessions:
            raise UserError(f"no turn fits the model's {context_tokens:,} tokens: lower --scale")
        num_turns = _count_turns(sessions)
        self._console.print(f"Replaying {num_turns:,} turns of {len(sessions):,} sessions")
        if num_left_out := _count_turns(self.sessions) - num_turns:
            reason = f"their sessions outgrow the model's {context_tokens:,} tokens"
            self._console.print(f"Leaving out {num_left_out:,} turns: {reason}")
        self.about["num_turns_left_out"] = num_left_out
        return sessions

    async def _show_progress(self, total: int) -> None:
        """A bar on a terminal, or else a line now and then."""
        console, results = self._console, self.replay.results
        columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
        began = said_at = time.monotonic()
        is_live = console.is_terminal
        with Progress(*columns, console=console, transient=True, disable=not is_live) as bar:
            task = bar.add_task("", total=total)
            while True:
                failed = f"{sum(bool(turn.error) for turn in results):,} failed"
                bar.update(task, completed=len(results), description=f"Turns, {failed}")
                if not is_live and (now := time.monotonic()) - said_at >= _LINE_SECONDS:
                    done = f"{len(results):,} of {total:,} turns"
                    console.print(f"{done} after {now - began:.0f} s, {failed}")
                    said_at = now
                await asyncio.sleep(_REFRESH_SECONDS)

    def _write(self, out: Path, result: dict[str, Any]) -> None:
        from baton.bench.plots import plot_replay

        turns = self.replay.results
        with _writing_in(out):
            (out / "summary.json").write_text(json.dumps(result, indent=2) + "\n")
            (out / "turns.jsonl").write_text("".join(json.dumps(asdict(t)) + "\n" for t in turns))
            plot_replay(turns, self.targets, out / "plots.png")
        self._console.print(f"Wrote summary.json, turns.jsonl and plots.png in {out}")


def _count_turns(sessions: Sequence[Session]) -> int:
    return sum(len(session.turns) for session in sessions)


@contextmanager
def _writing_in(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot write in {folder}: {error.strerror}") from None

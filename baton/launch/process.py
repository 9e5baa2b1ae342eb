"""Child processes of the `baton` command, which never outlive their parent."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from baton.cli import ERROR_PREFIX
from baton.launch.forking import ForkedProcess, can_fork
from baton.launch.supervisor import Supervised
from cluster_api.exits import PARENT_VARIABLE

_MAX_BACKOFF_SECONDS = 30.0
_ERROR_LINE = re.compile(r"(Error|Exception|error)(:|$)")
_STABLE_SECONDS = 60.0


@dataclass
class ChildProcess(Supervised):
    """Owns one process and its group, and appends to its log.

    Start it from the main thread: the kernel ends the child when the starting thread ends.
    """

    name: str
    arguments: Sequence[str]
    """For the `baton` command."""
    log: Path
    """The process's id is written beside it, as NAME.pid."""
    environment: Mapping[str, str] = field(default_factory=dict)
    process: "subprocess.Popen[bytes] | ForkedProcess | None" = None

    def _launch(self) -> None:
        self.process = self._create()
        draft = self.log.with_suffix(".new")  # so that no reader finds the file empty
        draft.write_text(str(self.process.pid))
        draft.replace(self.log.with_suffix(".pid"))

    def _create(self) -> "subprocess.Popen[bytes] | ForkedProcess":
        if can_fork(self.arguments, self.environment):
            return ForkedProcess(self.arguments, self.environment, self.log)
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "baton", *self.arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                env={**os.environ, **self.environment, PARENT_VARIABLE: str(os.getpid())},
                start_new_session=True,  # its ranks share its group; Ctrl-C reaches only us
            )

    @property
    def has_exited(self) -> bool:
        return self.process is not None and self.process.poll() is not None

    def _prepare_restart(self, age_seconds: float) -> None:
        """Ever more slowly if it keeps failing."""
        longer = min(2 * self._backoff_seconds + 1, _MAX_BACKOFF_SECONDS)
        # What was killed or drained from outside did not fail to start.
        assert self.process is not None
        is_own_fault = self.process.returncode not in (0, -signal.SIGKILL)
        self._backoff_seconds = longer if is_own_fault and age_seconds < _STABLE_SECONDS else 1.0
        self.signal(signal.SIGKILL)

    def signal(self, number: int) -> None:
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def explain_exit(self) -> str:
        assert self.process is not None
        if self.process.returncode == -signal.SIGKILL:
            return f"{self.name} was killed, perhaps for lack of memory"
        if self.process.returncode == 0:
            return f"{self.name} was drained or stopped"
        lines = self.log.read_text(errors="replace").strip().splitlines()[-50:]
        ours = [line.partition(ERROR_PREFIX)[2] for line in lines if ERROR_PREFIX in line]
        errors = [line for line in lines if _ERROR_LINE.search(line)]
        said = (ours or errors or [f"exit status {self.process.returncode}"])[-1]
        return f"{self.name}: {said} (log: {self.log})"


def is_alive(process: psutil.Process | int) -> bool:
    """A zombie is not, unless it still has threads, which keep its memory."""
    try:
        found = psutil.Process(process) if isinstance(process, int) else process
        return found.status() != psutil.STATUS_ZOMBIE or found.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def stop_all(children: Sequence[ChildProcess], grace_seconds: float = 3.0) -> None:
    """SIGINT, since to a worker SIGTERM means a drain, and here there is nowhere to drain to."""
    for child in children:
        child.signal(signal.SIGINT)
    deadline = time.monotonic() + grace_seconds
    for child in children:
        if child.process is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.process.wait(max(0.0, deadline - time.monotonic()))
            child.signal(signal.SIGKILL)
            child.process.wait()

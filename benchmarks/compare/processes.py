"""Servers with a log each, which do not outlive the comparison."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from baton.launch.process import is_alive
from cluster_api.exits import end_with_parent


class Process:
    def __init__(self, command: Sequence[str], log: Path, environment: Mapping[str, str]) -> None:
        self.log = log
        with log.open("w") as file:
            print(subprocess.list2cmdline(command), file=file, flush=True)
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                env={**os.environ, **environment},
                start_new_session=True,
                preexec_fn=lambda: end_with_parent(signal.SIGTERM),
            )

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def check(self) -> None:
        """Raises if it has exited."""
        if self._process.poll() is not None:
            lines = self.log.read_text(errors="replace").splitlines()
            errors = [line for line in lines if "Error" in line or "error:" in line]
            said = " | ".join(line[-300:] for line in (errors or lines)[-3:])
            raise RuntimeError(f"{self.log.stem} exited with {self._process.returncode}: {said}")

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.poll() is None:
                parent = psutil.Process(self._process.pid)
                return [parent, *parent.children(recursive=True)]
        return []

    def kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def stop_all(processes: Sequence[Process]) -> None:
    """Returns once they have given back their memory. None has anything to save."""
    members = [member for process in processes for member in process.family()]
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    for process in processes:
        process.kill_group()
    deadline = time.monotonic() + 20
    while any(map(is_alive, members)) and time.monotonic() < deadline:
        time.sleep(0.05)

"""Starting `baton` commands by forking a process that has imported vLLM once for all of them.

Importing vLLM is most of a CPU worker's start. On a GPU it is the least part, and each worker
must choose its devices before the import, so there nothing is forked.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from baton import cli
from baton.launch.vllm_adapter.preload import import_vllm
from cluster_api.exits import end_with_parent, exit_now
from cluster_api.heap import permanent_objects
from k3_cpu.plugin import has_gpu

_COMMANDS = ("prefill", "decode", "gateway")
_THREADS = "OMP_NUM_THREADS"
_is_loaded = False


def preload() -> None:
    """Call before this process has threads or channels, which a fork would not carry over."""
    global _is_loaded
    if has_gpu():
        return
    # If vLLM is broken, each child starts afresh and says so in its own log.
    with contextlib.suppress(Exception), permanent_objects():
        logging.disable(logging.WARNING)  # torch complains that there is no GPU
        try:
            import_vllm()
        finally:
            logging.disable(logging.NOTSET)
        _is_loaded = True


def can_fork(arguments: Sequence[str], environment: Mapping[str, str]) -> bool:
    """Any other variable may be one that vLLM reads when it is imported."""
    return _is_loaded and arguments[0] in _COMMANDS and environment.keys() <= {_THREADS}


class ForkedProcess:
    """The part of `subprocess.Popen` that a supervisor uses. It leads a session of its own."""

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.returncode: int | None = None
        sys.stdout.flush()
        self.pid = os.fork()
        if not self.pid:
            become_command(arguments, environment, log)

    def poll(self) -> int | None:
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self.returncode = os.waitstatus_to_exitcode(status) if pid else None
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        started = time.monotonic()
        while (returncode := self.poll()) is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired("baton", timeout)
            time.sleep(0.02)
        return returncode


def become_command(arguments: Sequence[str], environment: Mapping[str, str], log: Path) -> NoReturn:
    """For a process that has just been forked. It ends with its parent."""
    status = 1
    try:
        end_with_parent()
        _detach(log)
        status = _run(arguments, environment)
    except BaseException:
        traceback.print_exc()
    finally:
        exit_now(status)


def _detach(log: Path) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    os.setsid()
    with open(os.devnull, "rb") as nothing, log.open("ab") as file:
        os.dup2(nothing.fileno(), 0)
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    logging.root.handlers.clear()


def _run(arguments: Sequence[str], environment: Mapping[str, str]) -> int:
    os.environ.update(environment)
    import_module("torch").set_num_threads(int(os.environ.get(_THREADS, "1").split(",")[0]))
    sys.argv = ["baton", *arguments]
    import_module("setproctitle").setproctitle(" ".join(sys.argv))
    try:
        cli.main()
    except SystemExit as ending:
        return ending.code if isinstance(ending.code, int) else int(ending.code is not None)
    return 0

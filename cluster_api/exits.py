"""How processes end: with the one that started them, or at once."""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
from typing import NoReturn

PARENT_VARIABLE = "END_WITH_PID"
"""For `python -m baton`, in place of a `preexec_fn`. That needs a full fork, and beside gRPC's
threads a few in a hundred of those crash."""

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)


def end_with_parent(number: int = signal.SIGKILL) -> None:
    """Have the kernel send this process that signal when the thread that started it ends."""
    _LIBC.prctl(_PR_SET_PDEATHSIG, number)


def end_with_parent_if_asked() -> None:
    if parent := os.environ.pop(PARENT_VARIABLE, ""):
        end_with_parent()
        if parent != str(os.getppid()):
            sys.exit("the process that started this one has ended")


def exit_now(status: int) -> NoReturn:
    """Without finalising Python: a thread that left torch or Mooncake meanwhile would abort it."""
    with contextlib.suppress(BaseException):
        atexit._run_exitfuncs()
        sys.stdout.flush()
    os._exit(status)

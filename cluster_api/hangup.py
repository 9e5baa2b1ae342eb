"""SIGHUP's two meanings: read the settings again, or the terminal has gone."""

import math
import os
import signal
from enum import Enum, auto

# A shell passes SIGHUP to its jobs and then exits, so either may be seen first.
_TOGETHER_SECONDS = 2.0


class Hangup(Enum):
    RELOAD = auto()
    STOP = auto()


class HangupListener:
    """Takes over SIGHUP, so make it on the main thread. Poll it several times a second.

    The signal means "stop" if the process loses its terminal or its parent at about the same
    time, unless it runs under `nohup`. Neither loss stops it without the signal.
    """

    def __init__(self) -> None:
        self._is_pending, self._ties = False, _read_ties()
        self._signalled_at = self._cut_at = -math.inf
        self._may_stop = signal.signal(signal.SIGHUP, self._on_signal) != signal.SIG_IGN

    def detach(self) -> None:
        """In a forked child, whose parent decides when it stops."""
        self._may_stop = False

    def poll(self, now: float) -> Hangup | None:
        is_signalled = self._is_pending
        if is_signalled:
            self._is_pending, self._signalled_at = False, now
        if self._may_stop and (ties := _read_ties()) != self._ties:
            self._ties, self._cut_at = ties, now
        if self._may_stop and now - min(self._signalled_at, self._cut_at) < _TOGETHER_SECONDS:
            self._may_stop = False
            return Hangup.STOP
        return Hangup.RELOAD if is_signalled else None

    def _on_signal(self, *_: object) -> None:
        self._is_pending = True


def _read_ties() -> tuple[int, bool]:
    """The parent's id, and whether there is a controlling terminal."""
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return os.getppid(), False
    return os.getppid(), True

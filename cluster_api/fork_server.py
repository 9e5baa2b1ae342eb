"""Running a client's costly input in a process of its own, which can be limited and ended.

    owner --one pipe for each call--> server --fork--> a process that answers once

A thread cannot be stopped, and a process with threads cannot safely fork. So the server is forked
first, shares its owner's imports, and never has a second thread.
"""

import logging
import os
import resource
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import psutil

from cluster_api.exits import end_with_parent

logger = logging.getLogger(__name__)

Handler = Callable[[Any], Any]

# Every call first gets this much CPU time. The few that need more start again in a narrower lane,
# so that they wait for each other and not in front of the rest.
_QUICK_SECONDS, _NUM_QUICK, _NUM_SLOW = 1, 4, 2
_MEMORY_BYTES = 4 << 30
_NICENESS = 5
_POLL_SECONDS = 0.05


class OverLimit(ValueError):
    """The call ran out of CPU time or memory."""


class ForkServer:
    """Owns the server's process. Construct it on the main thread, before any other thread starts.

    After `set_up`, any thread may `call`. If the server is killed, its owner gets SIGTERM.
    """

    def __init__(self, cpu_seconds: int) -> None:
        self._cpu_seconds, self._lock = cpu_seconds, threading.Lock()
        self._control, theirs = Pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                self._control.close()
                _serve(theirs)
            finally:
                os._exit(0)
        theirs.close()
        self._quick = ThreadPoolExecutor(_NUM_QUICK, "baton-quick-fork")
        self._slow = ThreadPoolExecutor(_NUM_SLOW, "baton-slow-fork")

    def set_up(self, make_handler: Callable[[], Handler]) -> None:
        """It is pickled. The server runs it before the first call, and all calls share its work."""
        self._control.send(make_handler)

    def call(self, argument: Any, is_abandoned: Callable[[], bool]) -> Future[Any]:
        """The handler's result, or ValueError. Its process ends as soon as `is_abandoned`."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()

        def attempt(cpu_seconds: int) -> None:
            try:
                future.set_result(self._run(argument, cpu_seconds, is_abandoned))
            except Exception as error:
                if isinstance(error, OverLimit) and cpu_seconds < self._cpu_seconds:
                    self._slow.submit(attempt, self._cpu_seconds)
                else:
                    future.set_exception(error)

        self._quick.submit(attempt, _QUICK_SECONDS)
        return future

    def close(self) -> None:
        self._control.close()
        os.waitpid(self._pid, 0)

    def _run(self, argument: Any, cpu_seconds: int, is_abandoned: Callable[[], bool]) -> Any:
        if is_abandoned():
            raise ValueError("it was abandoned")
        (ours, theirs), (watched, held) = Pipe(), Pipe(duplex=False)
        with ours, held:  # closing `held` ends the process
            with theirs, watched:
                self._hand_over(theirs, watched)
            try:
                ours.send((argument, cpu_seconds))
                while not ours.poll(_POLL_SECONDS):
                    if is_abandoned():
                        raise ValueError("it was abandoned")
                result, problem = ours.recv()
            except (EOFError, OSError):
                limits = f"{cpu_seconds} s of CPU time or {_MEMORY_BYTES >> 30} GiB of memory"
                raise OverLimit(f"it needs more than {limits}") from None
        if problem is not None:
            raise ValueError(problem)
        return result

    def _hand_over(self, *pipes: Connection) -> None:
        try:
            with self._lock:
                for pipe in pipes:
                    send_handle(self._control, pipe.fileno(), self._pid)
        except OSError:
            logger.error("the fork server has died: stopping, to be started again")
            os.kill(os.getpid(), signal.SIGTERM)
            raise


def _serve(control: Connection) -> None:
    end_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # an owner that drains still makes calls
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    handler, pids = cache(control.recv()), dict[Any, int]()
    while True:
        for ready in wait([control, *pids]):
            if ready is not control:
                os.kill(pids[ready], signal.SIGKILL)
                os.waitpid(pids.pop(ready), 0)
                continue
            pipe, watched = (Connection(recv_handle(control)) for _ in range(2))
            with pipe:
                with suppress(Exception):  # the call then meets the same error, and reports it
                    handler()
                if (pid := os.fork()) == 0:
                    try:
                        _answer(pipe, handler)
                    finally:
                        os._exit(0)
            pids[watched] = pid


def _answer(pipe: Connection, handler: Callable[[], Handler]) -> None:
    end_with_parent()
    os.nice(_NICENESS)
    argument, cpu_seconds = pipe.recv()
    memory_bytes = psutil.Process().memory_info().vms + _MEMORY_BYTES
    limits = {resource.RLIMIT_CPU: cpu_seconds, resource.RLIMIT_AS: memory_bytes}
    for kind, limit in {**limits, resource.RLIMIT_CORE: 0}.items():
        with suppress(ValueError):  # the operator's is lower
            resource.setrlimit(kind, (limit, limit))
    try:
        pipe.send((handler()(argument), None))
    except MemoryError:
        pass
    except Exception as error:
        pipe.send((None, str(error)))

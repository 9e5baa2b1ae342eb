"""Telling a long step from a frozen engine, from another thread."""

import faulthandler
import logging
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable

logger = logging.getLogger(__name__)

SAMPLE_SECONDS = 1.0
_COMPILER = re.compile(
    r"/(triton/(compiler|backends|runtime/(build|autotuner))|_inductor/|_dynamo/convert_frame"
    r"|flashinfer/jit/|cutlass/base_dsl/|deep_gemm/|tilelang/)"
)
_MODEL = "/torch/nn/modules/module.py"

Stack = list[tuple[str, int, int]]
"""Each frame's file, instruction and identity."""


def is_working(before: Stack, after: Stack) -> bool:
    """Compiling a kernel, or moving through the model. A polling loop also moves, but elsewhere."""
    files = [file for file, _, _ in after]
    is_moving = before != after and any(file.endswith(_MODEL) for file in files)
    return is_moving or any(_COMPILER.search(file) for file in files)


def watch_work(thread_id: int, on_work: Callable[[], object]) -> None:
    """Never returns. Calls `on_work` for each sample that finds the thread at work."""
    before: Stack = []
    while True:
        time.sleep(SAMPLE_SECONDS)
        if is_working(before, before := _sample(thread_id)):
            on_work()


class Watchdog:
    """Watches the thread that made it, which must call `beat` between steps."""

    def __init__(self, hang_seconds: float, on_busy: Callable[[], None]) -> None:
        self._hang_seconds, self._on_busy = hang_seconds, on_busy
        self._thread_id = threading.get_ident()
        self._num_silent_samples = 0
        threading.Thread(target=self._watch, name="baton-watchdog", daemon=True).start()

    def beat(self) -> None:
        self._num_silent_samples = 0

    def on_work_elsewhere(self) -> None:
        """From any thread: a rank that a step waits for is at work."""
        if self._num_silent_samples > 1:
            self._on_busy()

    def _watch(self) -> None:
        """It counts samples, not time, so that a stopped process does not exit when it wakes."""
        before: Stack = []
        while self._num_silent_samples * SAMPLE_SECONDS < self._hang_seconds:
            self._num_silent_samples += 1
            time.sleep(SAMPLE_SECONDS)
            after = _sample(self._thread_id) if self._num_silent_samples else []
            if is_working(before, after):
                self._on_busy()
            before = after
        logger.error("one step has taken %g s; exiting", self._hang_seconds)
        faulthandler.dump_traceback()
        os._exit(1)


def _sample(thread_id: int) -> Stack:
    top = sys._current_frames().get(thread_id)
    frames = traceback.walk_stack(top) if top else ()
    return [(frame.f_code.co_filename, frame.f_lasti, id(frame)) for frame, _ in frames]

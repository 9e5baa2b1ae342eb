"""Torch's profiler inside an engine, which imports this module as a vLLM worker extension.

SIGUSR2 starts it and stops it. The engine answers each time by writing the file named by its pid,
in the folder $KERNEL_TIMER_FOLDER. A CPU has no kernels, so its operators stand in for them.
"""

import json
import os
import signal
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

_NUM_LISTED = 12
_running: list[profile] = []


class Extension:
    pass


def _toggle(*_: object) -> None:
    on_gpu = torch.cuda.is_available()
    if not _running:
        _running.append(
            profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])
        )
        _running[0].start()
        _answer({})
        return
    profiler: Any = _running.pop()
    profiler.stop()
    device = DeviceType.CUDA if on_gpu else DeviceType.CPU
    events = [e for e in profiler.profiler.kineto_results.events() if e.device_type() == device]
    by_name, busy, end = Counter[str](), 0, 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        by_name[event.name()[:100]] += event.duration_ns()
        busy += max(0, event.end_ns() - max(end, event.start_ns()))  # streams may overlap
        end = max(end, event.end_ns())
    longest = {name: ns / 1e6 for name, ns in by_name.most_common(_NUM_LISTED)}
    _answer({"ms": busy / 1e6, "num_kernels": len(events), "longest_ms": longest})


def _answer(figures: dict[str, Any]) -> None:
    path = Path(os.environ["KERNEL_TIMER_FOLDER"], str(os.getpid()))
    pending = path.with_suffix(".pending")
    pending.write_text(json.dumps(figures))
    pending.replace(path)


signal.signal(signal.SIGUSR2, _toggle)
_answer({})

"""The host tier on one engine: is a reload exact, what does it add, and what do saves cost?

python -m benchmarks.reload --model k3-rank --tokens 100000 [-- VLLM_FLAGS]
"""

import argparse
import logging
import os
import random
import statistics
import sys
import threading
import time
from typing import Any

import torch

from k3_cpu.plugin import has_gpu
from tests.support.rig import EngineRig, ask

_SAVED_BYTES = "baton_worker_host_copied_bytes_total"


class ReloadBench:
    """Steps its engine as a worker does: a copy's end wakes it."""

    def __init__(self, rig: Any, num_tokens: int) -> None:
        self._rig, self._snapshots, self._woken = rig, rig.snapshots, threading.Event()
        self._prompt = random.Random(0).choices(range(32, 127), k=num_tokens)
        rig.engine.add_progress_listener(self._woken.set)

    def prime(self) -> None:
        started, host = time.perf_counter(), self._rig.worker.host_copier.host
        self._rig.run(ask(self._prompt[:100], "warm"))
        host.wait_for(host.spec.num_slots - 1)
        print(f"the tier was pinned {time.perf_counter() - started:.1f} s after the first step")
        self._rig.run(ask(self._prompt, "session", max_tokens=1))

    def turn(self, is_reloaded: bool) -> tuple[float, Any, float]:
        """The seconds to the end of a one-token turn, its result, and the bytes reloaded."""
        rig, before = self._rig, self._rig.metric(_SAVED_BYTES, kind="reload")
        for cache in (self._snapshots.cache, self._snapshots.host.cache):
            for snapshot in [each for each in cache if each.num_tokens > len(self._prompt)]:
                cache.evict(snapshot)
        if is_reloaded:
            rig.evict_parked()
            rig.fill_with_nan()
        if has_gpu():
            torch.cuda.synchronize()
        submit = ask([*self._prompt, 40], "session", max_tokens=1, logprobs=5)
        rig.start(submit)
        started, num_idle = time.perf_counter(), 0
        while submit.attempt_id in self._snapshots.states:
            if num_idle >= 3 and self._woken.wait(0.02):
                self._woken.clear()
                num_idle = 0
            num_idle = 0 if rig.step(pause_seconds=0) else num_idle + 1
        seconds, result = time.perf_counter() - started, rig.finish(submit)
        rig.settle()
        return seconds, result, rig.metric(_SAVED_BYTES, kind="reload") - before

    def stream(self, num_tokens: int, save_every: int) -> tuple[float, float]:
        """Seconds for each token, and the bytes saved each second. 0 saves nothing."""
        rig, host = self._rig, self._snapshots.host
        session = max(self._snapshots.cache, key=lambda each: each.num_tokens)
        submit = ask(self._prompt[:64], max_tokens=num_tokens + 8)
        rig.start(submit)
        tokens = rig.results[submit.attempt_id].tokens
        rig.step_until(lambda: len(tokens) >= 4 and not host.is_busy)
        started, first, due = time.perf_counter(), len(tokens), 0
        before = rig.metric(_SAVED_BYTES, kind="save")
        while len(tokens) < num_tokens:
            if save_every and len(tokens) >= due and not host.is_busy:
                host.clear()
                host.on_parked(session)
                due = len(tokens) + save_every
            rig.step(pause_seconds=0)
        seconds, count = time.perf_counter() - started, len(tokens) - first
        rig.finish(submit)
        rig.settle()
        return seconds / count, (rig.metric(_SAVED_BYTES, kind="save") - before) / seconds


def link_seconds(num_bytes: int) -> float:
    """For one plain copy of so many bytes from pinned memory, scaled from at most 1 GiB."""
    size, times = min(num_bytes, 1 << 30), []
    source = torch.ones(size, dtype=torch.uint8, pin_memory=has_gpu())
    target = torch.empty(size, dtype=torch.uint8, device="cuda" if has_gpu() else "cpu")
    for _ in range(4):
        started = time.perf_counter()
        target.copy_(source)
        if has_gpu():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times) * num_bytes / size


def measure(bench: ReloadBench, num_tokens: int, stream_tokens: int) -> bool:
    bench.prime()
    pairs = [(bench.turn(False), bench.turn(True)) for _ in range(5)][1:]
    is_exact = all(
        (one.tokens, one.logprobs, one.cached) == (other.tokens, other.logprobs, num_tokens)
        for (_, one, _), (_, other, _) in pairs
    )
    print(f"exact after a reload: {is_exact} (parked {pairs[0][0][1]}, reloaded {pairs[0][1][1]})")
    parked, reloaded = (statistics.median(pair[i][0] for pair in pairs) for i in (0, 1))
    num_bytes = int(pairs[0][1][2])
    added, link = reloaded - parked, link_seconds(max(num_bytes, 1))
    print(
        f"a turn takes {parked * 1e3:.1f} ms parked; reloading {num_bytes / 1e9:.2f} GB adds "
        f"{added * 1e3:.1f} ms, {added / link:.2f} times the link's {link * 1e3:.1f} ms",
        flush=True,
    )
    bench.stream(16, 0)
    cases = {"no saves": 0, "the session every 128 tokens": 128, "saves without a pause": 1}
    runs = [[bench.stream(stream_tokens, every) for every in cases.values()] for _ in range(3)]
    quiet = statistics.median(run[0][0] for run in runs)
    for name, samples in zip(cases, zip(*runs, strict=True), strict=True):
        gap, rate = map(statistics.median, zip(*samples, strict=True))
        print(f"{name}: {gap * 1e3:.2f} ms a token ({gap / quiet - 1:+.1%}), {rate / 1e9:.1f} GB/s")
    return is_exact and num_bytes > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="k3-mini")
    parser.add_argument("--tokens", type=int, default=2000)
    parser.add_argument("--stream-tokens", type=int, default=256 if has_gpu() else 32)
    parser.add_argument("--bytes", type=int, default=12 << 30 if has_gpu() else 160 << 20)
    parser.add_argument("flags", nargs="*", help="for vLLM, after --")
    args = parser.parse_args()
    logging.basicConfig()
    logging.getLogger("kv_transfer").setLevel(logging.INFO)
    settings = {"model": args.model, "host_cache.memory_bytes": args.bytes, "pool.enabled": False}
    settings["worker.prompt_graphs"] = False  # no measured step would use one
    flags = [f"--max-model-len={args.tokens + 1024}", f"--kv-cache-memory-bytes={args.bytes}"]
    rig: Any = EngineRig(settings, [*flags, *args.flags])  # type: ignore[no-untyped-call]
    with torch.inference_mode():
        is_exact = measure(ReloadBench(rig, args.tokens), args.tokens, args.stream_tokens)
    total, count = (rig.metric(f"baton_worker_host_reload_seconds_{s}") for s in ("sum", "count"))
    print(f"on the rank, copying and checking took {total / max(count, 1) * 1e3:.1f} ms a reload")
    sys.stdout.flush()
    os._exit(0 if is_exact else 1)  # Mooncake's threads would keep it alive


if __name__ == "__main__":
    main()

"""How long one stream waits after each fault: `python -m benchmarks.recovery`."""

import itertools
import os
import random
import secrets
import signal
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer

from baton.chaos.cluster import OwnCluster
from baton.chaos.load import SAMPLINGS
from baton.chaos.streams import RecordedStream, find_difference

_SMALL = "--max-model-len=32768", f"--kv-cache-memory-bytes={256 << 20}"
FAULTS = {
    "none": ("decode", 0),
    "decode worker killed": ("decode", signal.SIGKILL),
    "decode worker drained": ("decode", signal.SIGTERM),
    "decode worker frozen": ("decode", signal.SIGSTOP),
    "prefill worker killed": ("prefill-0", signal.SIGKILL),
    "prefill worker frozen": ("prefill-0", signal.SIGSTOP),
    "only router killed": ("router", signal.SIGKILL),
    "store killed": ("store", signal.SIGKILL),
}


def measure(
    cluster: OwnCluster, body: dict[str, Any], target: str, number: int
) -> tuple[RecordedStream, float]:
    """The stream, and its longest wait from the fault on."""
    stream, cold = RecordedStream(), body | {"cache_salt": secrets.token_hex(8)}
    with httpx.Client(base_url=cluster.url, timeout=120, trust_env=False) as http:
        reader = threading.Thread(target=stream.read, args=(http, cold, "disaggregated"))
        reader.start()
        if target.startswith("prefill"):
            while reader.is_alive() and not any(each["running"] for each in cluster.workers()):
                time.sleep(0.01)
        else:
            while len(stream.tokens) < 20 and reader.is_alive():
                time.sleep(0.001)
        if target == "decode":
            target = stream.headers["x-baton-decode"].rpartition("-")[0]
        pid, times = cluster.pid(target), [time.monotonic()]
        os.kill(pid, number)
        reader.join()
    if number == signal.SIGSTOP:
        os.kill(pid, signal.SIGCONT)
    elif number:
        cluster.wait_until(lambda: cluster.pid(target) != pid, "a restart")
    cluster.wait_until(cluster.is_whole, "its recovery")
    times += [at for at in stream.times if at > times[0]]
    return stream, max(b - a for a, b in itertools.pairwise(times))


def main(
    repeats: Annotated[int, typer.Option(min=1)] = 3,
    prompt_tokens: Annotated[int, typer.Option(min=2)] = 1000,
) -> None:
    prompt = random.Random(0).choices(range(32, 127), k=prompt_tokens)
    with (
        tempfile.TemporaryDirectory() as folder,
        OwnCluster(Path(folder), ["--decode=2", "--", *_SMALL]) as cluster,
    ):
        body = {"model": cluster.model, "prompt": prompt, "max_tokens": 40, "logprobs": 0}
        body |= SAMPLINGS["seeded"] | {"seed": 1}
        expected, _ = measure(cluster, body, *FAULTS["none"])
        print("| Fault | Median wait (s) | Longest (s) | Same tokens |\n|---|---|---|---|")
        for name, fault in FAULTS.items():
            streams, waits = zip(
                *(measure(cluster, body, *fault) for _ in range(repeats)), strict=True
            )
            same = sum(not (s.error or find_difference(expected, s, 1e-3, False)) for s in streams)
            figures = f"{statistics.median(waits):.2f} | {max(waits):.2f} | {same} of {repeats}"
            print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    typer.run(main)

"""What a greedy client adds to another stream's longest pause, and to the gateway's memory.

python -m benchmarks.isolation

A real cluster serves `k3-mini` with K3's size of vocabulary, at default settings. The greedy
clients run in another process, one after the other, beside one long stream. Windows with no client
are the control. A pause is the median over the rounds, and memory is the most of any.
"""

import json
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path

import httpx
import psutil

from cluster_api.file_limit import raise_file_limit
from tests.support import greedy_clients as greedy
from tests.support.cluster import HOST, Cluster, wait_for
from tests.support.wide_model import write_wide_model

CONTEXT = 131_072
MAX_ADDED_SECONDS, MAX_ADDED_MIB = 0.2, 512
WINDOW_SECONDS, NUM_ROUNDS = 2.0, 3


def nobody(port: int) -> str:
    return ""


def runner_limits(port: int) -> str:
    tokens = range(1025)
    told = [
        greedy.generate(port + 1, token_ids=[65], sampling={"max_tokens": 2**31 - 1})[0],
        greedy.post(port, {"prompt": "a", "allowed_token_ids": list(tokens)}).status_code,
        greedy.post(
            port, {"prompt": "a", "logit_bias": dict.fromkeys(range(10**5), 1)}
        ).status_code,
    ]
    return " ".join(map(str, told))


def idle_connections(port: int) -> str:
    with greedy.idle_connections(port, 2000):
        time.sleep(1)
        return f"/health {httpx.get(f'http://{HOST}:{port}/health', trust_env=False).status_code}"


def huge_chat(port: int) -> str:
    return str(greedy.huge_chat(port).json()["error"]["code"])


def unfinished_uploads(port: int) -> str:
    with greedy.unfinished_uploads(port, 12) as uploads:
        time.sleep(0.5)
        return f"{sum(map(greedy.has_news, uploads))} refused"


def costly_grammars(port: int) -> str:
    with greedy.costly_grammars(port, 2):
        time.sleep(3)
    started = time.monotonic()
    status = constrained(port, json={"enum": ["yes", "no"]})
    return f"the next schema: {status} in {time.monotonic() - started:.1f} s"


def huge_grpc_requests(port: int) -> str:
    lists = greedy.many_checkpoints, greedy.many_biases
    clients = *lists, greedy.huge_prompt, greedy.longest_parsed_prompt
    return " ".join({client(port + 1)[0] for client in clients})


def impossible_grammars(port: int) -> str:
    told = [constrained(port, json={"$ref": "#"}), constrained(port, grammar="root ::= root")]
    body = {"prompt": "a", "structured_outputs": {"regex": "b"}, "allowed_token_ids": [97]}
    return " ".join(map(str, [*told, greedy.post(port, body).status_code]))


def full_context(port: int) -> str:
    body = {"prompt": [65] * CONTEXT, "max_tokens": None}
    return str(greedy.post(port, body).json()["error"]["code"])


def constrained(port: int, **grammar: object) -> int:
    body = {"prompt": "a", "max_tokens": 1, "structured_outputs": grammar}
    return greedy.post(port, body).status_code


CLIENTS = [
    *(nobody, runner_limits, idle_connections, huge_chat, unfinished_uploads, nobody),
    *(costly_grammars, huge_grpc_requests, impossible_grammars, full_context, nobody),
]


class Watch:
    """The times of one stream's events, and samples of the gateway's resident memory."""

    def __init__(self, cluster: Cluster) -> None:
        self.events: list[float] = []
        self.memory: list[tuple[float, int]] = []
        self.last_event = ""
        self._gateway = psutil.Process(int((cluster.folder / "gateway.pid").read_text()))
        self.reader = threading.Thread(target=self._read, args=[cluster], daemon=True)
        self.reader.start()
        threading.Thread(target=self._sample, daemon=True).start()

    def _read(self, cluster: Cluster) -> None:
        body = {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
        with cluster.http.stream("POST", "/v1/completions", json=body) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    self.events.append(time.monotonic())
                    self.last_event = line[6:]

    def _sample(self) -> None:
        with suppress(psutil.NoSuchProcess):
            while True:
                self.memory.append((time.monotonic(), self._gateway.memory_info().rss >> 20))
                time.sleep(0.02)

    def since(self, start: float) -> tuple[float, int]:
        """The longest pause, and the most MiB."""
        end = time.monotonic()
        wait_for(lambda: self.events[-1] > end, 60, "the stream")
        pause = max(after - before for before, after in pairwise(self.events) if after > start)
        return pause, max(mib for at, mib in self.memory if at > start)


def main() -> None:
    raise_file_limit()
    with (
        tempfile.TemporaryDirectory() as name,
        ProcessPoolExecutor(1, get_context("spawn")) as clients,
        Cluster(Path(name), f"--model={write_wide_model(Path(name, 'model'))}") as cluster,
    ):
        # Or the costly grammars would be abandoned while the compilers still load the tokenizer.
        constrained(cluster.port, regex="a")
        clients.submit(nobody, cluster.port).result()
        watch, runs = Watch(cluster), defaultdict(list)
        wait_for(lambda: len(watch.events) > 20, 60, "the stream")
        for client in CLIENTS * NUM_ROUNDS:
            start = time.monotonic()
            told = clients.submit(client, cluster.port).result()
            time.sleep(max(0.3, start + WINDOW_SECONDS - time.monotonic()))
            runs[client.__name__].append((*watch.since(start), told))
        start = time.monotonic()
        cluster.launcher.signal(signal.SIGINT)
        cluster.launcher.process.wait()
        stop_seconds = time.monotonic() - start
        watch.reader.join()

    usual, idle_mib = statistics.median(run[0] for run in runs["nobody"]), runs["nobody"][0][1]
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; the gateway had {idle_mib} MiB")
    print(f"{'client':22}{'pause, s':>9}{'worst':>7}{'added':>7}{'MiB added':>11}  it was told")
    is_over = False
    for name, own in runs.items():
        pauses, sizes, (told, *_) = zip(*own, strict=True)
        pause, mib = statistics.median(pauses), max(sizes) - idle_mib
        print(f"{name:22}{pause:9.2f}{max(pauses):7.2f}{pause - usual:7.2f}{mib:11}  {told}")
        is_over |= pause - usual > MAX_ADDED_SECONDS or mib > MAX_ADDED_MIB
    ending = json.loads(watch.last_event).get("error", {}).get("message")
    print(f"Ctrl-C took {stop_seconds:.1f} s, and the stream ended with: {ending}")
    if is_over:
        sys.exit(f"over the target of {MAX_ADDED_SECONDS} s or {MAX_ADDED_MIB} MiB")


if __name__ == "__main__":
    main()

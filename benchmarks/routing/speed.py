"""Placement time, its scaling, and the index's memory.

python -m benchmarks.routing.speed
"""

import gc
import json
import os
import time

import numpy as np
import psutil

from baton.simulation.hardware import Hardware
from cluster_api.config import Config
from cluster_api.heap import collect_seldom
from cluster_api.keys import CHUNK_TOKENS, PrefixKeys
from cluster_api.percentiles import Percentiles
from cluster_api.proto.generation_pb2 import GenerateRequest
from cluster_api.proto.worker_pb2 import Load, Report, SnapshotInfo
from router.prefix.index import SnapshotIndex
from router.scheduling.dispatcher import Dispatcher, Ticket
from router.workers.fleet import Fleet, WorkerHandle

NUM_ENTRIES, NUM_TURN_TOKENS = 1_000_000, 650
RANDOM = np.random.default_rng(0)


def draw(num_tokens: int) -> bytes:
    return RANDOM.integers(0, 160_000, num_tokens, dtype="<u4").tobytes()


def snapshot_of(packed: bytes) -> SnapshotInfo:
    keys = PrefixKeys(packed)
    return SnapshotInfo(key=keys.at(len(keys)), anchor=keys.chain[-1], num_tokens=len(keys))


def fill(index: SnapshotIndex, holders: list[str], count: int) -> None:
    """With the costliest entries: no two share a key or an anchor."""
    for holder in holders:
        lengths = RANDOM.integers(CHUNK_TOKENS, 200_000, count // len(holders)).tolist()
        infos = (
            SnapshotInfo(key=os.urandom(16), anchor=os.urandom(16), num_tokens=length)
            for length in lengths
        )
        index.update(holder, (), infos)


def time_placement(
    num_tokens: int, num_workers: int, num_requests: int, is_new: bool = False
) -> dict[str, float]:
    """From tokens to a booked plan. Every worker holds a shared first fifth; one holds the rest.

    A new prompt shares nothing, and is hashed in full.
    """
    num_sessions = min(32, 8_000_000 // num_tokens)  # as many as the router remembers
    fleet, hardware, shared = Fleet(), Hardware(), draw(num_tokens // 5)
    dispatcher, prefix = Dispatcher(Config(), fleet), snapshot_of(shared)
    for number in range(num_workers):
        role = "decode" if number % 4 else "prefill"
        hello = getattr(hardware, role).hello(f"{role}-{number}", role)
        fleet.join(worker := WorkerHandle("", hello, lambda command: None))
        load = Load(num_running=int(RANDOM.integers(40 if number % 4 else 2)))
        fleet.on_report(worker, Report(hello=hello, stored=[prefix], load=load))
    fill(dispatcher.cluster.index, list(fleet.workers), 400 * num_workers)
    decoders = [worker for worker in fleet.serving() if worker.hello.role == "decode"]
    histories = [shared + draw(num_tokens * 4 // 5 - NUM_TURN_TOKENS) for _ in range(num_sessions)]
    for number, history in enumerate(histories):
        fleet.on_report(decoders[number % len(decoders)], Report(stored=[snapshot_of(history)]))
    seconds, plans = [], []
    for number in range(num_sessions + num_requests):
        prompt = histories[number % num_sessions] + draw(NUM_TURN_TOKENS)
        prompt = draw(num_tokens) if is_new else prompt
        ticket = Ticket(GenerateRequest(packed_token_ids=prompt), plans.append, print)
        started = time.thread_time()
        dispatcher.submit(ticket)
        seconds.append(time.thread_time() - started)
        dispatcher.finish(ticket)
    assert {plan.num_cached_tokens for plan in plans} == {0 if is_new else len(histories[0]) // 4}
    timed = Percentiles.of(seconds[num_sessions:])
    return {
        "tokens": num_tokens,
        "workers": num_workers,
        "new": is_new,
        "p50_ms": 1000 * timed.p50,
        "p99_ms": 1000 * timed.p99,
    }


def measure_index() -> dict[str, float]:
    gc.collect()
    before, index = psutil.Process().memory_info().rss, SnapshotIndex()
    fill(index, [f"decode-{number}" for number in range(250)], NUM_ENTRIES)
    return {"entries": len(index), "rss_mb": (psutil.Process().memory_info().rss - before) / 1e6}


def main() -> None:
    collect_seldom()  # as the router does
    results = [measure_index()]
    for size in ((100_000, 256), (10_000, 256), (1_000_000, 256), (100_000, 26), (100_000, 2560)):
        results += [time_placement(*size, 1000, is_new) for is_new in (False, True)]
    for result in results:
        print(json.dumps({name: round(value, 2) for name, value in result.items()}))


if __name__ == "__main__":
    main()

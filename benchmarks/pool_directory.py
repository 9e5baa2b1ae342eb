"""The CPU time that the pool's directory takes, with a real master and K3-sized sessions.

    python -m benchmarks.pool_directory [--sessions 1000] [--workers 1 16 256] [--seconds 30]

Each session has the objects of 100,000 tokens, with tiny values. Each second, `--turns` sessions
store a new state and remove their last. Workers are real copies of the directory, in this process.
The store's and the master's time is what they take beyond a run with the same turns and no worker.
A listing is timed once, and spread over the interval that the directory allows between two.
"""

import argparse
import json
import threading
import time
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from benchmarks.pool_store import HOST, k3_layout, running_store
from cluster_api.config.pool import PoolConfig
from cluster_api.exits import exit_now
from cluster_api.keys import PrefixKeys, pack_tokens
from kv_transfer.pool.directory import PoolDirectory
from kv_transfer.pool.directory_link import DirectoryLink
from kv_transfer.pool.directory_protocol import Update
from kv_transfer.pool.directory_server import MAX_LISTING_SHARE
from kv_transfer.pool.mooncake import connect
from kv_transfer.pool.names import PooledSnapshot
from kv_transfer.pool.parts import names_for
from kv_transfer.scheduler.pool_policy import link_at

NAMES = names_for(k3_layout(), "0" * 32)
FIRST_TOKENS, TURN_TOKENS = 100_000, 700
VALUE = np.zeros(64, np.uint8)


class Session:
    def __init__(self, store: Any, number: int) -> None:
        self._store = store
        self._keys = PrefixKeys(pack_tokens(np.arange(FIRST_TOKENS)), salt=str(number))
        self._entry = self._put(num_held_spans=0)

    def take_turn(self) -> Update:
        old, span = self._entry, NAMES.span_tokens
        num_spans = old.end.num_tokens // span
        self._keys.extend(pack_tokens(np.arange(TURN_TOKENS)))
        self._entry = self._put(num_spans)
        self._store.batch_remove(NAMES.of_unshared(old, self._keys.at(num_spans * span)), True)
        return {self._entry.end.key: self._entry, old.end.key: None}

    def _put(self, num_held_spans: int) -> PooledSnapshot:
        keys = self._keys
        entry = PooledSnapshot(link_at(keys, len(keys)), history=link_at(keys, len(keys) - 300))
        rows = NAMES.row_links(entry.end, keys.chain)[num_held_spans:]
        names = [NAMES.of(part, entry.end) for part in NAMES.state_parts]
        names += [NAMES.of(part, link) for link in rows for part in NAMES.row_parts]
        names += NAMES.of_labels(entry)
        places, sizes = [VALUE.ctypes.data] * len(names), [len(VALUE)] * len(names)
        assert not any(self._store.batch_put_from(names, places, sizes))
        return entry


def cpu_seconds(processes: list[psutil.Process]) -> NDArray[np.float64]:
    return np.array([sum(process.cpu_times()[:2]) for process in processes])


def link_seconds() -> float:
    threads = (each for each in threading.enumerate() if each.name == "baton-pool-directory")
    return sum(time.clock_gettime(time.pthread_getcpuclockid(each.ident or 0)) for each in threads)


def take_turns(sessions: Iterator[Session], workers: list[PoolDirectory], options: Any) -> float:
    """Returns the CPU time of the workers' calls, which their engines' threads would make."""
    started, writers, seconds = time.monotonic(), cycle(workers), 0.0
    for turn in range(options.seconds * options.turns):
        time.sleep(max(0.0, started + turn / options.turns - time.monotonic()))
        update, before = next(sessions).take_turn(), time.thread_time()
        if workers:
            next(writers).change(update)
        for worker in workers if turn % options.turns == 0 else ():
            worker.take_changes()
        seconds += time.thread_time() - before
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=1000)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--seconds", type=int, default=30)
    parser.add_argument("--turns", type=int, default=20)
    options = parser.parse_args()
    with running_store(256 << 20) as (address, process):
        store, servers = connect(address, HOST, "tcp", ""), [process, *process.children()]
        store.register_buffer(VALUE.ctypes.data, len(VALUE))
        sessions = cycle([Session(store, number) for number in range(options.sessions)])
        before = cpu_seconds(servers)
        take_turns(sessions, [], options)
        baseline = cpu_seconds(servers) - before
        for num_workers in options.workers:
            before = cpu_seconds(servers)
            links = [DirectoryLink(PoolConfig(address=address), NAMES) for _ in range(num_workers)]
            workers = [PoolDirectory(link) for link in links]
            for worker in workers:
                while worker.take_changes() and len(worker.entries) != options.sessions:
                    time.sleep(0.1)
            listing = cpu_seconds(servers) - before
            before, links_before, started = cpu_seconds(servers), link_seconds(), time.monotonic()
            on_workers = take_turns(sessions, workers, options) + link_seconds() - links_before
            seconds = time.monotonic() - started
            changes = float((cpu_seconds(servers) - before - baseline).sum()) / seconds
            listings = float(listing.sum() / listing[0]) * MAX_LISTING_SHARE
            result = {
                "workers": num_workers,
                "start_cpu_seconds": listing.sum(),
                "changes_percent": 100 * changes,
                "listings_percent": 100 * listings,
                "directory_percent": 100 * (changes + listings),
                "each_worker_percent": 100 * on_workers / seconds / num_workers,
            }
            print(json.dumps({name: round(value, 2) for name, value in result.items()}), flush=True)
            for link in links:
                link.close()
            time.sleep(1)


if __name__ == "__main__":
    main()
    exit_now(0)

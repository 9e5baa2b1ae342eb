"""A read from the pool, checks and copies included, beside raw Mooncake getting the same objects.

    python -m benchmarks.pool_read [--tokens N] [--layers N] [--set pool.num_read_lanes=8]

The snapshot has K3's shapes, and its cache is on the GPU if there is one. Raw Mooncake reads into
host memory and checks nothing. It is tried with several numbers of threads, and its best counts.
"""

import argparse
import json
import mmap
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from baton.commands.options import read_config
from benchmarks.pool_store import HOST, k3_layout, running_store
from cluster_api.exits import exit_now
from cluster_api.keys import PrefixKeys, pack_tokens
from kv_transfer.kinds import STATE
from kv_transfer.layout import Layout
from kv_transfer.messages import PoolWrite, PullJob
from kv_transfer.pool.mooncake import connect
from kv_transfer.pool.names import ChainLink, PooledSnapshot
from kv_transfer.pool.objects import TRAILER_BYTES
from kv_transfer.pool.packing import Packing, Window
from kv_transfer.pool.parts import names_for
from kv_transfer.pool.worker import PoolWorker
from kv_transfer.worker.memory import CacheMemory

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
PAGE_TOKENS = 768
RAW_THREADS = 1, 2, 4, 8


def make_cache(layout: Layout, num_pages: int) -> CacheMemory:
    views = []
    for region in layout.regions:
        units = (1, region.num_heads) if region.kind == STATE else (num_pages, PAGE_TOKENS)
        words = torch.randint(1 << 62, (*units, region.head_bytes // 8), device=DEVICE)
        views.append(words.view(torch.uint8))
    return CacheMemory(
        layout, 0, 1, views, [int(region.kind == STATE) for region in layout.regions]
    )


def raw_reader(store: Any, windows: list[Window]) -> Callable[[int], None]:
    slot_bytes = max(window.staged_bytes for window in windows)
    buffer = np.frombuffer(mmap.mmap(-1, max(RAW_THREADS) * slot_bytes), np.uint8)
    store.register_buffer(buffer.ctypes.data, len(buffer))

    def read_share(thread: int, num_threads: int) -> None:
        for window in windows[thread::num_threads]:
            stride, first = window.size + TRAILER_BYTES, buffer.ctypes.data + thread * slot_bytes
            places = [first + index * stride for index in range(len(window.names))]
            sizes = [stride] * len(places)
            assert store.batch_get_into(window.names, places, sizes) == sizes

    def read(num_threads: int) -> None:
        with ThreadPoolExecutor(num_threads) as threads:
            list(threads.map(read_share, range(num_threads), [num_threads] * num_threads))

    return read


def timed(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    on_gpu = DEVICE.type == "cuda"
    parser.add_argument("--tokens", type=int, default=100_000 if on_gpu else 12_288)
    parser.add_argument("--layers", type=int, default=93)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    layout, num_tokens = k3_layout(options.layers), options.tokens
    num_bytes = layout.state_bytes() + num_tokens * layout.row_bytes()
    blocks = list(range(-(-num_tokens // PAGE_TOKENS))), [0]
    memory, names = make_cache(layout, len(blocks[0])), names_for(layout, "benchmark")
    keys = PrefixKeys(pack_tokens(range(num_tokens)))
    end = ChainLink(num_tokens, keys.at(num_tokens), keys.chain[-1])

    with running_store(int(1.3 * num_bytes) + (64 << 20)) as (address, _):
        config = read_config(None, options.set, {"pool.address": address})
        pool = PoolWorker(config, memory, names.fingerprint, lambda: None)
        while not pool.client.is_connected:
            time.sleep(0.1)
        labels = names.of_labels(PooledSnapshot(end))
        pool.submit([PoolWrite(0, end.key, num_tokens, keys.chain, blocks, "benchmark", labels)])
        while not (reports := pool.take_reports()):
            time.sleep(0.05)
        assert not reports[0].error, reports
        written = memory.seal("", blocks, range(num_tokens), end.key).finish()
        for view in memory.views:
            view.zero_()
        pool.finish_device_work()

        packing = Packing(memory, names, config.pool.window_bytes)
        rows = packing.row_windows(names.row_links(end, keys.chain), blocks, is_write=False)
        windows = [*packing.state_windows(end, blocks, is_write=False), *rows]
        store = connect(address, HOST, config.transfer.protocol, config.transfer.devices)
        read_raw = raw_reader(store, windows)
        job = PullJob("", end.key, num_tokens, blocks, (), range(0), keys.chain)
        rounds = [
            [timed(pool.read, job, lambda: True), *(timed(read_raw, n) for n in RAW_THREADS)]
            for _ in range(1 + options.rounds)
        ]
        assert memory.seal("", blocks, range(num_tokens), end.key).finish() == written
        pool.client.close()
    ours, *raw = (
        num_bytes / statistics.median(each) / 1e9 for each in zip(*rounds[1:], strict=True)
    )
    result = {
        "device": DEVICE.type,
        "gigabytes": round(num_bytes / 1e9, 2),
        "write_gb_per_s": round(num_bytes / reports[0].seconds / 1e9, 2),
        "read_gb_per_s": round(ours, 2),
        "raw_gb_per_s_by_threads": {n: round(r, 2) for n, r in zip(RAW_THREADS, raw, strict=True)},
        "share_of_raw": round(ours / max(raw), 2),
    }
    print(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
    exit_now(0)

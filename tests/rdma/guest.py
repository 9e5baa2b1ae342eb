"""Runs inside the emulated machine, and prints what it sees for `test_soft_roce.py` to judge.

Importing torch is the slowest part under emulation, so the peers are forked after it.
"""

import json
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from cluster_api.config import load_config
from cluster_api.errors import UserError
from cluster_api.proto.snapshot_pb2 import BlockGroup, Offer
from kv_transfer.kinds import ROWS, STATE
from kv_transfer.mooncake.transport import MooncakeTransport
from kv_transfer.pool.client import StoreClient
from kv_transfer.pool.mooncake import connect
from kv_transfer.pool.server import run_store

HOST, FORK = sys.argv[1], multiprocessing.get_context("fork")
KEY, NUM_TOKENS, BLOCK_TOKENS, WINDOW = bytes(16), 512, 128, 1 << 16
BLOCKS = list(range(NUM_TOKENS // BLOCK_TOKENS)), [0]
HOLD_SECONDS = 60
SETTINGS = {
    "host": HOST,
    "transfer.protocol": "rdma",
    "transfer.lanes": 2,
    "transfer.window_bytes": WINDOW,
    "transfer.quarantine_bytes": 4 * WINDOW,
    "pool.address": f"{HOST}:50051",
    "pool.port": 50051,
    "pool.memory_bytes": 32 << 20,
    "pool.timeout_seconds": 30,
}
CONFIG = load_config(None, SETTINGS, {})


def tell(name, value):
    print(f"\nSEEN {json.dumps([name, value])} at {time.monotonic():.0f} s")


def refusal(action, *arguments):
    try:
        action(*arguments)
    except UserError as error:
        return str(error)
    return ""


def num_rdma_packets():
    return int(Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts").read_text())


def make_memory(seed):
    import torch

    from kv_transfer.layout import Layout, Region
    from kv_transfer.worker.memory import CacheMemory

    regions = Region("state", STATE, "float32", 8, 1 << 15), Region("mla", ROWS, "float32", 1, 512)
    torch.manual_seed(seed)
    shapes = (1, 8, 1 << 15), (len(BLOCKS[0]), BLOCK_TOKENS, 512)
    views = [torch.randint(256, shape, dtype=torch.uint8) for shape in shapes]
    return CacheMemory(Layout(regions), 0, 1, views, [1, 0])


def serve(seed, parent):
    memory, server = make_memory(seed), MooncakeTransport(CONFIG.transfer, HOST)
    for address, num_bytes in memory.allocations().items():
        server.register(address, num_bytes)
    offer = Offer(key=KEY, num_tokens=NUM_TOKENS, end_row=NUM_TOKENS)
    offer.groups.extend(BlockGroup(block_size=BLOCK_TOKENS, block_ids=ids) for ids in BLOCKS)
    offer.shards.append(memory.seal(server.endpoint, BLOCKS, range(NUM_TOKENS), KEY).finish())
    parent.send_bytes(offer.SerializeToString())
    signal.pause()


def start_peer(seed):
    ours, theirs = FORK.Pipe()
    process = FORK.Process(target=serve, args=(seed, theirs))
    process.start()
    theirs.close()
    return process, Offer.FromString(ours.recv_bytes())


def try_pulls():
    import torch

    from kv_transfer.messages import PullJob
    from kv_transfer.worker.probe import probe_device
    from kv_transfer.worker.pull import PeerPull
    from kv_transfer.worker.read_pool import StagedReadPool

    (doomed, doomed_offer), (_, healthy_offer) = start_peer(1), start_peer(2)
    device, expected = torch.device("cpu"), {seed: make_memory(seed) for seed in (1, 2)}
    lanes = StagedReadPool(CONFIG.transfer, HOST, device, WINDOW)

    def pull(offer, seed):
        memory, job = make_memory(0), PullJob("", KEY, NUM_TOKENS, BLOCKS, (), range(0))
        running = PeerPull(job, memory, lanes, "", WINDOW)
        running.add_offer(offer)
        error = running.run().error
        is_right = all(map(torch.equal, memory.views, expected[seed].views))
        return error or ("right" if is_right else "wrong")

    before = num_rdma_packets()
    error = refusal(probe_device, CONFIG.transfer, HOST, device)
    tell("own read", [error, num_rdma_packets() - before])
    before = num_rdma_packets()
    outcomes = [pull(doomed_offer, 1), pull(healthy_offer, 2)]
    tell("pulls", [outcomes, num_rdma_packets() - before])

    doomed.kill()
    doomed.join()
    pulls = partial(pull, doomed_offer, 1), partial(pull, healthy_offer, 2)
    try_dead_peer(lanes, doomed_offer.shards[0].endpoint, *pulls)


def longest_pause(is_over):
    """Of a thread that only sleeps, until `is_over` is set."""
    ticks = [time.monotonic()]
    while not is_over.is_set():
        time.sleep(0.05)
        ticks.append(time.monotonic())
    return max(later - earlier for earlier, later in pairwise(ticks))


def num_threads_and_descriptors():
    return len(os.listdir("/proc/self/task")) + len(os.listdir("/proc/self/fd"))


@contextmanager
def kept_open(lanes, endpoint):
    """Reads from `endpoint` go out, but keep their lanes until this ends, so that no clock decides.

    Mooncake spins on a dead peer's reads, on both emulated cores: on a busy host, a healthy pull's
    Python alone can outlast them. Yields the reads that have begun, and those that have returned.
    """
    begun, returned, is_over, read = [], [], threading.Event(), MooncakeTransport.read

    def read_and_wait(transport, source, *arguments):
        if source != endpoint:
            return read(transport, source, *arguments)
        for lane in list(lanes._lanes):
            if (task := lane.task) and task.peer == endpoint:
                task.deadline = time.monotonic() + HOLD_SECONDS
        begun.append(transport)
        try:
            return read(transport, source, *arguments)
        finally:
            returned.append(transport)
            is_over.wait(HOLD_SECONDS)

    with patch.object(MooncakeTransport, "read", read_and_wait):
        yield begun, returned
    is_over.set()


def try_dead_peer(lanes, endpoint, pull_dead, pull_healthy):
    from kv_transfer.worker.lane import LaneState

    healthy, quarantined = [], 0
    is_over, num_held = threading.Event(), num_threads_and_descriptors()
    with ThreadPoolExecutor(7) as threads:
        with kept_open(lanes, endpoint) as (begun, returned):
            failing = [threads.submit(pull_dead) for _ in range(6)]
            # The dead peer gets the lanes that are connected to it. Any other would fail at once.
            while len(begun) < CONFIG.transfer.lanes:
                time.sleep(0.05)
            while not healthy or len(returned) < len(begun):
                healthy.append(pull_healthy())
            has_waited = any(each.done() for each in failing)
            pause, failed_at = threads.submit(longest_pause, is_over), time.monotonic()
        wait(failing, return_when=FIRST_COMPLETED)
        while lanes.quarantined_bytes:
            quarantined = max(quarantined, lanes.quarantined_bytes)
            healthy.append(pull_healthy())
        closing_seconds = time.monotonic() - failed_at
        is_over.set()
    while lanes._in_state(LaneState.STARTING):  # or a leak could pass for a lane not yet built
        time.sleep(0.05)
    healthy.append(pull_healthy())
    seen = {
        "dead": [each.result() for each in failing],
        "healthy": sorted(set(healthy)),
        "waited for the dead": has_waited,
        "quarantine share": quarantined / CONFIG.transfer.quarantine_bytes,
        "closing seconds": closing_seconds,
        "longest pause": pause.result(),
        "left behind": num_threads_and_descriptors() - num_held,
    }
    tell("killed peer", seen)


def try_pool(client):
    while not client.is_connected:
        time.sleep(0.5)
    data, before = os.urandom(1 << 19), num_rdma_packets()
    client.buffer[: len(data)] = data
    while (put := client.call("put", ["name"], 0, len(data), "test").value) == "full":
        time.sleep(0.5)  # its member has not lent its memory yet
    client.buffer[: len(data)] = bytes(len(data))
    got = client.call("get", ["name"], 0, len(data)).value
    tell("pool", [put, got, client.buffer[: len(data)] == data, num_rdma_packets() - before])


def try_refusals():
    from baton.launch.rdma_checks import RDMA_CHECKS

    for name, devices in ("wrong name", "mlx5_9"), ("port down", "rxe1"):
        transfer = CONFIG.transfer.model_copy(update={"devices": devices})
        pool = CONFIG.pool.address, HOST, "rdma", devices
        tell(name, [refusal(MooncakeTransport, transfer, HOST), refusal(connect, *pool)])
    for devices in ("rxe0", "rxe1"):
        config = load_config(None, SETTINGS | {"transfer.devices": devices}, {})
        checks = {name: check for name, check in RDMA_CHECKS.items() if name != "register"}
        tell(f"doctor {devices}", {name: refusal(check, config) for name, check in checks.items()})


if __name__ == "__main__":
    try:
        tell("started", True)
        FORK.Process(target=run_store, args=(CONFIG, None)).start()
        try_refusals()
        try_pulls()
        try_pool(StoreClient(CONFIG, 1 << 20))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(0)

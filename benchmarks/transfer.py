"""A large pull, checks included, beside raw Mooncake reading the same bytes.

    python -m benchmarks.transfer [--tokens N] [--set transfer.lanes=4]

The source is another process. The snapshot has K3's shapes and depth.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

from baton.commands.options import read_config
from benchmarks.pool_store import k3_layout
from cluster_api.config.transfer import TransferConfig
from cluster_api.proto.snapshot_pb2 import BlockGroup, Offer
from kv_transfer.kinds import STATE
from kv_transfer.messages import PullJob
from kv_transfer.mooncake.transport import MooncakeTransport
from kv_transfer.worker.memory import CacheMemory
from kv_transfer.worker.pull import PeerPull
from kv_transfer.worker.read_pool import StagedReadPool
from kv_transfer.worker.reads import SnapshotRead, plan_reads

HOST, KEY, BLOCK_TOKENS = "127.0.0.1", bytes(16), 5760
DEVICE = torch.device("cuda", 0) if torch.cuda.device_count() else torch.device("cpu")
LAYOUT = k3_layout()


class UncheckedPull(PeerPull):
    def _verify(self, read: SnapshotRead, staged: torch.Tensor) -> None:
        """The difference from a real pull is what the receiver's checksums cost."""


def make_memory(num_tokens: int) -> tuple[CacheMemory, tuple[list[int], ...]]:
    pages = list(range(-(-num_tokens // BLOCK_TOKENS)))
    shapes = [
        (1, r.num_heads, r.head_bytes)
        if r.kind == STATE
        else (len(pages), BLOCK_TOKENS, r.head_bytes)
        for r in LAYOUT.regions
    ]
    sizes = [count * units * width for count, units, width in shapes]
    cache = torch.empty(sum(sizes) // 8, dtype=torch.int64, device=DEVICE).random_()
    parts = cache.view(torch.uint8).split(sizes)
    views = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
    return CacheMemory(LAYOUT, 0, 1, views, [int(r.kind == STATE) for r in LAYOUT.regions]), (
        pages,
        [0],
    )


def serve(config: TransferConfig, num_tokens: int, peer: Connection) -> None:
    (memory, blocks), transport = make_memory(num_tokens), MooncakeTransport(config, HOST)
    for address, num_bytes in memory.allocations().items():
        transport.register(address, num_bytes)
    offer = Offer(key=KEY, num_tokens=num_tokens, end_row=num_tokens)
    offer.groups.extend(BlockGroup(block_size=BLOCK_TOKENS, block_ids=ids) for ids in blocks)
    offer.shards.append(memory.seal(transport.endpoint, blocks, range(num_tokens), KEY).finish())
    peer.send_bytes(offer.SerializeToString())
    peer.recv_bytes()


def measure(config: TransferConfig, offer: Offer, repeats: int) -> dict[str, object]:
    (memory, blocks), tokens = make_memory(offer.num_tokens), range(offer.num_tokens)
    lanes = StagedReadPool(config, HOST, DEVICE, config.read_bytes)
    whole = plan_reads(memory.slice, offer, 0, 1 << 40)
    pieces = [piece for read in whole for piece in read.pieces]
    num_bytes = sum(length for _, length in pieces)
    raw = MooncakeTransport(config, HOST, may_sleep=False)
    target = torch.zeros(num_bytes, dtype=torch.uint8, device=DEVICE)
    raw.register(target.data_ptr(), num_bytes)

    def pull(kind: type[PeerPull]) -> None:
        job = PullJob("", KEY, offer.num_tokens, blocks, (), range(0))
        running = kind(job, memory, lanes, "", config.read_bytes)
        running.add_offer(offer)
        if error := running.run().error:
            raise SystemExit(error)

    actions: dict[str, Callable[[], object]] = {
        "raw": lambda: raw.read(offer.shards[0].endpoint, target.data_ptr(), pieces),
        "pull": lambda: pull(PeerPull),
        "unchecked_pull": lambda: pull(UncheckedPull),
        "sender_checksums": lambda: memory.seal("", blocks, tokens, KEY).finish(),
    }
    times: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(2 + repeats):
        for name, action in actions.items():
            started = time.perf_counter()
            action()
            times[name].append(1e3 * (time.perf_counter() - started))
    kept = {name: sorted(values[2:]) for name, values in times.items()}
    medians = {name: statistics.median(values) for name, values in kept.items()}
    return {
        "megabytes": round(num_bytes / 1e6),
        **{
            f"{name}_ms": f"{medians[name]:.2f} ({values[0]:.2f} to {values[-1]:.2f})"
            for name, values in kept.items()
        },
        "pull_rate_of_raw": round(medians["raw"] / medians["pull"], 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--set", action="append", default=[])
    options = parser.parse_args()
    config = read_config(None, options.set, {}).transfer
    torch.set_num_threads(1)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    source = context.Process(target=serve, args=(config, options.tokens, theirs), daemon=True)
    source.start()
    theirs.close()
    print(json.dumps(measure(config, Offer.FromString(ours.recv_bytes()), options.repeats)))
    source.kill()


if __name__ == "__main__":
    main()

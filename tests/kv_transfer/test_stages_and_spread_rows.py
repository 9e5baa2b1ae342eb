"""PP2 into TP2 with DCP2, on real engines.

Neither worker splits the model as the other does, so each is the other's reference.
"""

import json
import os
import queue
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import psutil
import pytest

from cluster_api.proto.worker_pb2_grpc import WorkerStub
from k3_cpu.checkpoints.shapes import SHAPES
from k3_cpu.checkpoints.store import write_checkpoint
from kv_transfer.pool.names import MARKER
from tests.support.answers import assert_same, complete, fresh_salt, prompt_of
from tests.support.cluster import Cluster, wait_for
from tests.support.programs import REPOSITORY
from tests.support.store import names_in

pytestmark = pytest.mark.engine

# The second stage begins inside a residual block, and has the most rows and the fewest states.
SHAPE = replace(SHAPES["k3-duo"], num_layers=6, num_heads=4, hidden=128)
CACHED = "baton_cached_tokens_total"
PREFILL = ["--pipeline-parallel-size=2"]
DECODE = ["-tp=2", "--decode-context-parallel-size=2", "--cp-kv-cache-interleave-size=4"]
# vLLM imports the first in each rank, and the second in the scheduler's process.
SABOTAGE = [
    "--worker-extension-cls=tests.faults.sabotage.Extension",
    f"--reasoning-parser-plugin={REPOSITORY}/tests/faults/sabotage.py",
]


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    settings = {
        "prefill.vllm_args": [*PREFILL, *SABOTAGE],
        "decode.vllm_args": [*DECODE, *SABOTAGE],
        "pool.idle_seconds": 0,
        "retention.ladder_min_tokens": 0,
        "health.canary_seconds": 0,
    }
    cluster = Cluster(
        folder,
        f"--model={write_checkpoint(folder / 'model', SHAPE)}",
        *(f"--set={name}={json.dumps(value)}" for name, value in settings.items()),
        "--",
        "--max-model-len=1024",
        "--max-num-batched-tokens=200",
        f"--kv-cache-memory-bytes={24 << 20}",
    )
    cluster.launcher.environment = {
        "SABOTAGE_FOLDER": folder,
        "PYTHONPATH": os.pathsep.join([str(REPOSITORY), os.environ.get("PYTHONPATH", "")]),
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    }
    with cluster:
        yield cluster


def evict_everything(cluster):
    for worker in cluster.workers():
        orders = cluster.folder / str(worker["pid"])
        orders.write_text("evict")
        wait_for(lambda orders=orders: not orders.exists())
    wait_for(lambda: not any(w["parked_bytes"] for w in cluster.workers()), what="the router")


def test_a_handoff_equals_a_local_run_around_both_block_sizes(split):
    sizes = {worker["block_size"] for worker in split.workers()}
    for length in sorted({2, 6, 601, *(size + extra for size in sizes for extra in (1, 2))}):
        moved = complete(split, prompt_of(length), "disaggregated")
        assert moved.headers["x-baton-miss-reason"] == "new_tokens" and moved.moved_bytes > 0
        assert_same(moved, complete(split, prompt_of(length), "local"))


def test_spread_rows_go_back_to_the_stages_for_the_next_turn(split):
    salt, history = fresh_salt(), prompt_of(301)
    history += complete(split, history, "local", salt).tokens
    turn = history + prompt_of(150)
    warm = complete(split, turn, "disaggregated", salt)
    assert warm.cached == len(history) - 1
    assert_same(warm, complete(split, turn, "local"))


@pytest.mark.parametrize(("route", "length"), [("local", 333), ("disaggregated", 377)])
def test_each_layout_resumes_from_what_the_other_wrote_to_the_pool(split, route, length):
    def is_pooled(tokens):
        return any(f"{MARKER}/{len(tokens) - 1}/" in name for name in names_in(store))

    store = json.loads((split.folder / "config.json").read_text())["pool"]["address"]
    salt, prompt = fresh_salt(), prompt_of(length)
    history = prompt + complete(split, prompt, "disaggregated", salt).tokens
    wait_for(lambda: is_pooled(prompt) and is_pooled(history), what="both layouts' entries")
    evict_everything(split)
    # Each reads what the other wrote: the stages wrote the prompt, and the spread rows the answer.
    known = prompt if route == "local" else history
    turn, before = [*known, 10, *prompt_of(20)], split.metric(CACHED, source="pool")
    warm = complete(split, turn, route, salt)
    assert warm.cached == len(known) - 1
    assert wait_for(lambda: split.metric(CACHED, source="pool") - before) == warm.cached
    assert_same(warm, complete(split, turn, "local"))


def test_both_layouts_resume_from_their_host_tiers(split):
    def reloads():
        return split.metric("baton_worker_host_copies_total", kind="reload", outcome="done")

    for worker in split.workers():
        (split.folder / str(worker["pid"])).write_text("write nothing")
    salts, prompt = [fresh_salt(), fresh_salt()], prompt_of(400)
    complete(split, prompt, "local", salts[0])
    complete(split, prompt, "disaggregated", salts[1])
    for seed in range(8):  # fills both caches
        complete(split, prompt_of(500, seed), "disaggregated", max_tokens=1)
    turn = prompt + prompt_of(20)
    cold = complete(split, turn, "local")
    for route, salt in zip(("local", "disaggregated"), salts, strict=True):
        before, warm = reloads(), complete(split, turn, route, salt)
        assert warm.cached >= len(prompt) - 1 and reloads() > before
        assert_same(warm, cold)


def test_a_worker_says_that_it_is_busy_while_a_rank_in_another_process_works(split):
    (worker,) = split.workers("decode")
    ranks = psutil.Process(worker["pid"]).children()
    orders = [split.folder / str(rank.pid) for rank in ranks]
    with grpc.insecure_channel(worker["address"]) as channel, ThreadPoolExecutor() as threads:
        commands = queue.SimpleQueue()
        reports = WorkerStub(channel).Session(iter(commands.get, None), timeout=30)
        hello = next(reports).hello
        for each in orders:
            each.write_text("busy")
        answer = threads.submit(complete, split, prompt_of(10), "local")
        try:
            assert any(report.is_busy for report in reports)
        finally:
            for each in orders:
                each.unlink()
            commands.put(None)
        assert answer.result().tokens
    assert 2 * hello.rank_bytes_per_token == hello.row_bytes_per_token

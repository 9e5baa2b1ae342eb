"""`baton verify` in bf16 under load: it passes, and fails once one layer's state arrives zeroed.

It runs on a GPU or a CPU. The environment may set:

- GPU_TEST_MODEL, k3-mini by default
- GPU_TEST_DRAFT, a seeded DSpark draft for that model, such as k3-rank-dspark
- GPU_TEST_CACHE_BYTES, for each worker
- GPU_TEST_VLLM_ARGS, flags for every engine
- GPU_TEST_DEPTHS, which KDA layers to zero in turn, from 0 (the first) to 1 (the last)
- OUT, a folder that gets every run's raw errors
"""

import json
import os
import random
import shlex
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from k3_cpu.checkpoints.store import ensure_checkpoint
from k3_cpu.plugin import has_gpu
from tests.support.answers import complete, prompt_of
from tests.support.cluster import Cluster, baton
from tests.support.programs import REPOSITORY

pytestmark = [pytest.mark.engine, pytest.mark.timeout(900)]
MODEL = os.environ.get("GPU_TEST_MODEL", "k3-mini")
DRAFT = os.environ.get("GPU_TEST_DRAFT")
DEPTHS = os.environ.get("GPU_TEST_DEPTHS", "0.5").split()
CACHE_BYTES = {"k3-tall": 14 << 30, "k3-rank": 5 << 30, "k3-slice": 3 << 30}.get(MODEL, 1 << 29)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    on_gpu = ["--gpu-memory-utilization=0.02", "--max-model-len=32768", "--max-num-seqs=16"]
    flags = [
        "--dtype=bfloat16",
        f"--kv-cache-memory-bytes={os.environ.get('GPU_TEST_CACHE_BYTES', CACHE_BYTES)}",
        "--worker-extension-cls=tests.faults.sabotage.Extension",
        *(on_gpu if has_gpu() else ["--max-model-len=256"]),
        *shlex.split(os.environ.get("GPU_TEST_VLLM_ARGS", "")),
    ]
    if DRAFT:
        draft = {"method": "dspark", "model": str(ensure_checkpoint(DRAFT))}
        draft |= {"num_speculative_tokens": 3, "attention_backend": "TRITON_MLA"}
        flags.append(f"--speculative-config={json.dumps(draft)}")
    cluster = Cluster(folder, f"--model={MODEL}", "--set=health.canary_seconds=2", "--", *flags)
    path = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    cluster.launcher.environment = {"SABOTAGE_FOLDER": folder, "PYTHONPATH": path}
    with cluster:
        yield cluster


@contextmanager
def under_load(cluster):
    stop = threading.Event()

    def ask(route):
        generator = random.Random(route)
        while not stop.wait(0 if has_gpu() else 2):  # a CPU has little to spare
            length = generator.randrange(20, 1500 if has_gpu() else 100)
            complete(cluster, prompt_of(length), route, max_tokens=generator.randrange(30, 120))

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(ask, route) for route in ("local", "disaggregated", "auto")]
        try:
            yield
        finally:
            stop.set()
        for client in clients:
            client.result()


def verify(cluster, label):
    with under_load(cluster):
        started = time.monotonic()
        run = baton("verify", f"--url={cluster.url}", "--json")
        seconds = time.monotonic() - started
    assert run.stdout, run.stderr
    if out := os.environ.get("OUT"):
        Path(out, f"verify-{MODEL}-{label}.json").write_text(run.stdout)
    verdict = json.loads(run.stdout)
    print(f"\n{MODEL} {label}: ok={verdict['ok']} in {seconds:.0f} s, noise {verdict['noise']}")
    for is_probe, kind in enumerate(["random", "probes"]):
        results = [r for r in verdict["results"] if r["case"]["is_state_probe"] == is_probe]
        print(f"  {kind} control:", *(f"{result['noise']:.3f}" for result in results))
        for paths in zip(*(result["paths"] for result in results), strict=True):
            errors = (f"{path['difference']['rms_error']:.3f}" for path in paths)
            print(f"  {kind} {paths[0]['path']}:", *errors)
            if is_probe:
                print("    against the control:", *(f"{p['control_error']:.3f}" for p in paths))
    failed = [check for check in verdict["checks"] if check["problem"]]
    print("  failed:", [(c["path"], c["num_prompt_tokens"], c["problem"]) for c in failed[-4:]])
    assert run.returncode == bool(failed)
    return failed


def test_a_sound_cluster_passes(pair):
    assert not verify(pair, "sound")
    assert bool(pair.metric("vllm:spec_decode_num_draft_tokens_total")) == bool(DRAFT)


@pytest.mark.parametrize("depth", DEPTHS)
def test_one_zeroed_state_fails(pair, depth):
    (worker,) = pair.workers("decode")
    orders = pair.folder / str(worker["pid"])
    orders.write_text(f"zero state {depth}")
    try:
        failed = verify(pair, f"zeroed-{depth}")
    finally:
        orders.unlink()
    assert any(c["path"] == "disaggregated" and "off by" in c["problem"] for c in failed)


def test_no_canary_took_a_worker_out(pair):
    time.sleep(5)  # for canaries that run alone, and so must be exact
    assert len(pair.workers()) == 2
    assert pair.metric("baton_worker_departures_total", cause="unhealthy") == 0

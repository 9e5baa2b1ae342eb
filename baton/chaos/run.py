"""A chaos run, from an empty machine to a verdict."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from baton.chaos import memory
from baton.chaos.cluster import OwnCluster
from baton.chaos.faults import describe, inflict, pair_up, plan_faults
from baton.chaos.load import NUM_CLIENTS, NUM_TURNS, ChaosLoad
from baton.chaos.streams import HUNG
from baton.chaos.tiers import TierCounts
from cluster_api.errors import UserError
from k3_cpu.plugin import has_gpu

_NUM_REPLAYS = 15
_MIN_SESSIONS = 6
_SETTLE_SECONDS = 5
_MIB = 1 << 20
# Small enough to fill early, so that eviction is tested and later growth means a leak.
_SMALL_TIERS = "--set=pool.memory_bytes=128MiB", "--set=host_cache.memory_bytes=128MiB"
_SMALL_CACHE = ("--kv-cache-memory-bytes=134217728",)


@dataclass
class ChaosResult:
    seed: int
    logs: str
    seconds: float = 0.0
    num_requests: int = 0
    num_tokens: int = 0
    num_wrong: int = 0
    num_failed: int = 0
    num_hung: int = 0
    leased_bytes: int = 0
    leaked_bytes: int = 0
    num_reloads: int = 0
    """From a host tier."""
    num_pool_reads: int = 0
    faults: list[dict[str, str | float]] = field(default_factory=list)
    memory_mib: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Resident, in the third and the last quarter, of each process that lived through the run."""
    problems: list[str] = field(default_factory=list)


def run_chaos(
    model: str,
    num_requests: int,
    num_faults: int,
    seed: int,
    tolerance: float | None,
    folder: Path,
    say: Callable[[str], None],
) -> ChaosResult:
    result, started = ChaosResult(seed, str(folder)), time.monotonic()
    flags = ["--max-model-len=2048", *(() if has_gpu() else _SMALL_CACHE)]
    arguments = [f"--model={model}", "--prefill=2", "--decode=2", *_SMALL_TIERS, "--", *flags]
    say(f"Starting two prefill and two decode workers; logs are in {folder}")
    with OwnCluster(folder, arguments) as cluster:
        is_exact = all(worker["traits"]["dtype"] == "float32" for worker in cluster.workers())
        tolerance = (1e-3 if is_exact else 0.5) if tolerance is None else tolerance
        load = ChaosLoad(cluster.url, cluster.model, seed, tolerance, is_exact)
        say("Recording the undisturbed answers")
        load.record(max(_MIN_SESSIONS, num_requests // (NUM_TURNS * _NUM_REPLAYS)))
        first_pids = {name: cluster.pid(name) for name in ("gateway", *cluster.names)}
        faults = plan_faults(num_faults, cluster.names, seed)
        rounds, spans, tiers = pair_up(faults), [], TierCounts(cluster)
        samples = {name: [cluster.memory_bytes(name)] for name in first_pids}

        def await_share(share: float) -> None:
            """And for every client to move on, so that no request meets two rounds of faults."""
            wanted = max(share * num_requests, len(load.outcomes) + 2 * NUM_CLIENTS)
            while (num_seen := len(load.outcomes)) < wanted:
                cluster.wait_until(lambda: len(load.outcomes) > num_seen, "any answer")
                for name, taken in samples.items():
                    with contextlib.suppress(psutil.Error):  # its exit is reported below
                        taken.append(cluster.memory_bytes(name))

        with load.running():
            for number, together in enumerate(rounds, 1):
                await_share(number / (len(rounds) + 1))
                tiers.read()
                progress = f"{number}/{len(rounds)} after {len(load.outcomes)} requests"
                say(f"{progress}: {describe(together)}")
                began = time.monotonic()
                inflict(cluster, together)
                spans.append((began, time.monotonic()))
            await_share(1)
        for together, (began, ended) in zip(rounds, spans, strict=True):
            hit = [one for one in load.outcomes if one.started_at < ended and one.ended_at > began]
            pause = max((one.pause_seconds for one in hit), default=0.0)
            seconds = {"pause_seconds": round(pause, 2), "whole_seconds": round(ended - began, 1)}
            for fault in together:
                others = describe([other for other in together if other != fault])
                result.faults.append({"fault": str(fault), **seconds, "beside": others})
        _judge_answers(result, load)
        _judge_tiers(result, tiers)
        _judge_blocks(result, cluster)
        survivors = [name for name, pid in first_pids.items() if cluster.pid(name) == pid]
        for name in survivors:
            _judge_memory(result, name, samples[name])
        targets = {fault.target for fault in faults if fault.is_fatal}
        for name in first_pids.keys() - {*survivors, *targets}:
            result.problems.append(f"{name} exited by itself")
    result.seconds = round(time.monotonic() - started)
    return result


def _judge_answers(result: ChaosResult, load: ChaosLoad) -> None:
    outcomes = load.outcomes
    result.num_requests, result.num_tokens = len(outcomes), sum(o.num_tokens for o in outcomes)
    result.num_wrong = sum(bool(one.difference) for one in outcomes)
    result.num_hung = sum(one.error == HUNG for one in outcomes)
    result.num_failed = sum(one.error not in ("", HUNG) for one in outcomes)
    kinds = Counter(filter(None, (one.difference or one.error for one in outcomes)))
    result.problems += [f"{number} x {text}" for text, number in kinds.most_common(10)]


def _judge_tiers(result: ChaosResult, tiers: TierCounts) -> None:
    """No fault here touches a live worker's memory, so a copy that fails its check is a bug."""
    tiers.read()
    result.num_reloads, result.num_pool_reads = tiers.total("reloads"), tiers.total("pool_reads")
    if num_failed := tiers.total("failed_copies"):
        result.problems.append(f"{num_failed} copies to or from a host tier failed")


def _judge_blocks(result: ChaosResult, cluster: OwnCluster) -> None:
    """With no request left and both tiers purged, any block that is not free has leaked."""

    def total(*names: str) -> int:
        return sum(worker[name] for worker in cluster.workers() for name in names)

    cluster.client.send("POST", "/v1/cluster/purge")
    with contextlib.suppress(UserError):
        held = "running", "leased_bytes", "used_bytes", "parked_bytes", "host_used_bytes"
        cluster.wait_until(lambda: not total(*held), "its blocks", _SETTLE_SECONDS)
    result.leased_bytes = total("leased_bytes")
    result.leaked_bytes = total("used_bytes", "parked_bytes", "host_used_bytes")
    if result.leased_bytes or result.leaked_bytes or total("running"):
        result.problems.append("workers still hold requests or blocks")
    if not cluster.is_whole():
        result.problems.append("a worker is out of rotation")


def _judge_memory(result: ChaosResult, name: str, samples: list[int]) -> None:
    before, after = (level // _MIB for level in memory.late_levels(samples))
    result.memory_mib[name] = before, after
    if result.num_requests >= memory.MIN_REQUESTS and memory.has_grown(samples):
        result.problems.append(f"{name} grew from {before} to {after} MiB")

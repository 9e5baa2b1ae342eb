"""Goodput, memory and fairness of a real CPU cluster at three times its capacity.

    python -m benchmarks.routing.overload [--seconds 20] [--target 3]

Requests are cold, and arrive at a steady rate whatever becomes of the earlier ones.
"""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from baton.bench.endpoint import Endpoint, Reply
from cluster_api.percentiles import Percentiles
from tests.support.cluster import Cluster

NUM_PROMPT_TOKENS, NUM_OUTPUT_TOKENS, NUM_CLOSED_CLIENTS = 256, 4, 6
TENANTS = ("flood", "quiet")
RANDOM = np.random.default_rng()


async def ask(endpoint: Endpoint) -> Reply:
    prompt = RANDOM.integers(32, 127, NUM_PROMPT_TOKENS, dtype=np.uint32)
    return await endpoint.complete(prompt, NUM_OUTPUT_TOKENS)


async def measure_capacity(endpoint: Endpoint, seconds: float) -> float:
    """Requests a second, from clients that each send the next when the last has ended."""
    started, count = time.perf_counter(), 0

    async def client() -> None:
        nonlocal count
        while time.perf_counter() - started < seconds:
            is_answered = not (await ask(endpoint)).error
            count += is_answered
            await asyncio.sleep(0 if is_answered else 0.2)

    await asyncio.gather(*(client() for _ in range(NUM_CLOSED_CLIENTS)))
    return count / (time.perf_counter() - started)


async def offer(endpoint: Endpoint, rate: float, seconds: float, target: float) -> dict[str, float]:
    async def ask_at(delay: float) -> Reply:
        await asyncio.sleep(delay)
        return await ask(endpoint)

    started = time.perf_counter()
    replies = await asyncio.gather(*map(ask_at, np.arange(0, seconds, 1 / rate).tolist()))
    elapsed = max(seconds, time.perf_counter() - started)
    good = sum(not r.error and r.first_token_seconds <= target for r in replies)
    refused = [r for r in replies if r.status == 429 and r.count_in("retry-after")]
    return {
        "sent": len(replies),
        "good": good,
        "refused": len(refused),
        "failed": sum(bool(r.error) for r in replies) - len(refused),
        "refusal_p50_seconds": Percentiles.of([r.ended_at - r.sent_at for r in refused]).p50,
        "goodput": good / elapsed,
    }


async def run(cluster: Cluster, router: psutil.Process, seconds: float, target: float) -> None:
    def show(name: str, figures: dict[str, float]) -> None:
        figures["router_mb"] = router.memory_info().rss / 1e6
        print(
            name, json.dumps({key: round(value, 3) for key, value in figures.items()}), flush=True
        )

    flood, quiet = (
        Endpoint(cluster.url, cluster.model, {"authorization": f"Bearer {name}"})
        for name in TENANTS
    )
    async with flood, quiet:
        await measure_capacity(flood, seconds / 4)
        capacity = await measure_capacity(flood, seconds / 2)
        show("capacity", {"requests_per_second": capacity})
        for load in (0.8, 1.0, 3.0):
            show(f"{load} x", await offer(flood, load * capacity, seconds, target))
        rates = ((flood, 3 * capacity), (quiet, 0.3 * capacity))
        both = await asyncio.gather(*(offer(*each, seconds, target) for each in rates))
        show("3.0 x, beside another", both[0])
        show("0.3 x, the other", both[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="at each load")
    parser.add_argument("--target", type=float, default=3, help="for the first token, in seconds")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        config = {
            "admission": {"first_token_seconds": given.target},
            "security": {"tenants": {tenant: {"keys": [tenant]} for tenant in TENANTS}},
        }
        (path := Path(name) / "config.json").write_text(json.dumps(config))
        with Cluster(Path(name), f"--config={path}", api_key=TENANTS[0]) as cluster:
            children = psutil.Process().children(recursive=True)
            (router,) = (child for child in children if "router" in child.cmdline())
            asyncio.run(run(cluster, router, given.seconds, given.target))


if __name__ == "__main__":
    main()

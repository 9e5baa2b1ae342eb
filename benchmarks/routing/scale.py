"""A real router's stalls and CPU time as its fleet grows tenfold.

    python -m benchmarks.routing.scale [--workers 512] [--seconds 30] [--busy]

Stand-in workers report and answer canaries. Eight gateways' real routes are asked for readiness,
and one's for the dashboard's data, once a second. The router and the workers each have a process.
"""

import argparse
import asyncio
import gc
import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import httpx
import psutil
import uvloop
from fastapi import FastAPI

from baton.launch.ports import free_ports
from benchmarks.routing.stand_ins import HOST, serve_workers
from cluster_api.config import Config
from cluster_api.config.load import ConfigSource
from cluster_api.file_limit import raise_file_limit
from cluster_api.heap import collect_seldom
from cluster_api.reload import ConfigReloader
from gateway.auth import guard_app
from gateway.cluster_routes import cluster_routes
from gateway.relay import Relay
from router.main import run_router

NUM_GATEWAYS, WATCH_SECONDS, STALL_SECONDS = 8, 0.001, 0.02


async def time_stalls(seconds: float) -> dict[str, float]:
    """Between two turns of a timer on this loop: the time, and this thread's CPU time."""
    gaps, end = [], time.perf_counter() + seconds
    marks: list[float] = []  # each collection's start and stop
    gc.callbacks.append(lambda *_: marks.append(time.thread_time()))
    while (wall := time.perf_counter()) < end:
        cpu = time.thread_time()
        await asyncio.sleep(WATCH_SECONDS)
        gaps.append((time.perf_counter() - wall, time.thread_time() - cpu))
    collections = [stop - start for start, stop in zip(marks[::2], marks[1::2], strict=True)]
    return {
        "longest_stall_ms": 1000 * max(gaps)[0],
        "its_cpu_ms": 1000 * max(gaps)[1],
        "most_cpu_in_a_stall_ms": 1000 * max(cpu for _, cpu in gaps),
        "stalls_over_20_ms": sum(wall > STALL_SECONDS for wall, _ in gaps),
        "stalls_over_20_ms_of_cpu": sum(cpu > STALL_SECONDS for _, cpu in gaps),
        "collections": len(collections),
        "longest_collection_ms": 1000 * max(collections, default=0.0),
    }


async def watch_router(source: ConfigSource, pipe: Connection) -> None:
    """Runs the router, and times its stalls for as long as the pipe says."""
    router = asyncio.create_task(run_router(ConfigReloader(source, "router")))
    pipe.send(await time_stalls(await asyncio.to_thread(pipe.recv)))
    await router


def run_in_loop(main: Callable[[Connection], Any], pipe: Connection) -> None:
    uvloop.run(main(pipe))


@contextmanager
def child(main: Callable[[Connection], Any]) -> Iterator[tuple[psutil.Process, Connection]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (process := context.Process(target=run_in_loop, args=(main, theirs))).start()
    theirs.close()
    try:
        yield psutil.Process(process.pid), ours
    finally:
        process.kill()
        process.join()


def gateway_routes(config: Config, relay: Relay) -> httpx.AsyncClient:
    app = FastAPI()
    guard_app(app, config)
    app.include_router(cluster_routes(relay))
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://gateway")


async def count_ready(gateway: httpx.AsyncClient) -> int:
    workers = (await gateway.get("/v1/activity")).json().get("workers", ())
    return sum(worker["state"] == "ready" for worker in workers)


async def poll(gateways: list[httpx.AsyncClient], num_workers: int, seconds: int) -> None:
    async def once() -> None:
        for answer in await asyncio.gather(*(gateway.get("/ready") for gateway in gateways)):
            answer.raise_for_status()
        assert await count_ready(gateways[0]) == num_workers

    for _ in range(seconds):
        await asyncio.gather(once(), asyncio.sleep(1))


async def measure(num_workers: int, seconds: int, is_busy: bool) -> dict[str, float]:
    with child(partial(serve_workers, num_workers, is_busy)) as (_, workers):
        (port, *_), addresses = free_ports(HOST, 1), workers.recv()
        source = ConfigSource(overrides={"router.port": port, "router.workers": addresses})
        config = source.load()
        with child(partial(watch_router, source)) as (router, stalls):
            relays = [Relay(config, print) for _ in range(NUM_GATEWAYS)]
            gateways = [gateway_routes(config, relay) for relay in relays]
            async with asyncio.timeout(120):
                while await count_ready(gateways[0]) < num_workers:
                    await asyncio.sleep(1)
            await asyncio.sleep(2)
            # The timer has a cost of its own, so CPU time is taken without it.
            began_at, before = time.monotonic(), sum(router.cpu_times()[:2])
            await poll(gateways, num_workers, seconds)
            cores = (sum(router.cpu_times()[:2]) - before) / (time.monotonic() - began_at)
            stalls.send(seconds)
            await poll(gateways, num_workers, seconds)
            workers.send(None)
            figures = {"workers": num_workers, "cores": cores, **stalls.recv(), **workers.recv()}
            for relay in relays:
                relay.close()
    return {**figures, "load_average": os.getloadavg()[0]}


async def main(num_workers: int, seconds: int, is_busy: bool) -> None:
    cores = []
    for count in (num_workers // 10, num_workers):
        figures = await measure(count, seconds, is_busy)
        print(json.dumps({name: round(value, 3) for name, value in figures.items()}), flush=True)
        cores.append(figures["cores"])
    print(json.dumps({"cpu_ratio": round(cores[1] / cores[0], 1)}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=512)
    parser.add_argument("--seconds", type=int, default=30, help="for CPU time, then for stalls")
    parser.add_argument("--busy", action="store_true", help="workers decode for another router")
    arguments = parser.parse_args()
    raise_file_limit()
    collect_seldom()
    uvloop.run(main(arguments.workers, arguments.seconds, arguments.busy))

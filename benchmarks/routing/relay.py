"""Tokens that a real `baton router` process relays for each second of its CPU time.

    python -m benchmarks.routing.relay [--workers 32] [--streams 64]

Stand-in workers make one token for each stream every 20 ms, and a stand-in gateway reads them.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from typing import Any

import grpc
import psutil
import uvloop

from baton.launch.ports import free_ports
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.router_pb2 import RelayRequests
from cluster_api.proto.router_pb2_grpc import RouterStub
from cluster_api.proto.worker_pb2 import Commands, Hello, Load, Report, Step
from cluster_api.proto.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server

HOST, STEP_SECONDS, NUM_OUTPUT_TOKENS = "127.0.0.1", 0.02, 900


class StandInWorker(WorkerServicer):
    def __init__(self, name: str, max_running: int) -> None:
        self._hello = Hello(worker_id=name, role="decode", max_running=max_running)

    async def Session(self, batches: AsyncIterator[Commands], _: Any) -> AsyncIterator[Report]:
        left: dict[str, int] = {}

        async def read() -> None:
            async for batch in batches:
                submits = (each.submit for each in batch.commands if each.HasField("submit"))
                left.update({submit.attempt_id: NUM_OUTPUT_TOKENS for submit in submits})

        reader = asyncio.create_task(read())
        yield Report(hello=self._hello)
        while not reader.done():
            await asyncio.sleep(STEP_SECONDS)
            step = Step(num_decodes=len(left), seconds=STEP_SECONDS)
            report = Report(step=step, load=Load(num_running=len(left)))
            for name in list(left):
                left[name] -= 1
                if 0 < left[name] < NUM_OUTPUT_TOKENS - 1:
                    report.tokens.request_ids.append(name)
                    report.tokens.token_ids.append(1000)
                    continue
                finish = pb.FINISH_NONE if left[name] else pb.FINISH_LENGTH
                report.outputs.add(request_id=name, token_ids=[1000], finish=finish)
                if finish:
                    del left[name]
            yield report


async def relay(port: int, router: psutil.Process, num_streams: int) -> dict[str, float]:
    async with grpc.aio.insecure_channel(f"{HOST}:{port}") as channel:
        call = RouterStub(channel).Relay(wait_for_ready=True)
        await call.read()
        before, num_tokens, num_ended = sum(router.cpu_times()[:2]), 0, 0
        requests = [
            pb.GenerateRequest(request_id=str(i), token_ids=[i] * 32) for i in range(num_streams)
        ]
        started = time.monotonic()
        await call.write(RelayRequests(requests=requests))
        while num_ended < num_streams:
            batch = await call.read()
            num_tokens += len(batch.tokens.token_ids)
            for output in batch.outputs:
                num_tokens += len(output.token_ids)
                num_ended += bool(output.finish)
        seconds = sum(router.cpu_times()[:2]) - before
    assert num_tokens == num_streams * NUM_OUTPUT_TOKENS
    return {
        "tokens_per_second": round(num_tokens / (time.monotonic() - started)),
        "tokens_per_cpu_second": round(num_tokens / seconds),
    }


async def main(num_workers: int, num_streams: int) -> None:
    (port, *_), servers, flags = free_ports(HOST, 1), [], []
    for number in range(num_workers):
        servers.append(server := grpc.aio.server())
        add_WorkerServicer_to_server(StandInWorker(f"decode-{number}", num_streams), server)
        flags.append(f"--worker={HOST}:{server.add_insecure_port(f'{HOST}:0')}")
        await server.start()
    command = [sys.executable, "-m", "baton", "router", f"--port={port}", *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as router:
        try:
            async with asyncio.timeout(120):
                result = await relay(port, psutil.Process(router.pid), num_workers * num_streams)
        finally:
            router.terminate()
    print(json.dumps({"workers": num_workers, "streams_per_worker": num_streams, **result}))
    for server in servers:
        await server.stop(None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=32)
    parser.add_argument("--streams", type=int, default=64, help="on each worker")
    arguments = parser.parse_args()
    uvloop.run(main(arguments.workers, arguments.streams))

"""Workers that only report and answer canaries, many to a process."""

import asyncio
import os
import random
import time
from collections import deque
from collections.abc import AsyncIterator
from itertools import count
from multiprocessing.connection import Connection
from typing import Any

import grpc

from baton.simulation.hardware import Hardware
from cluster_api.heap import collect_seldom
from cluster_api.logprobs import NUM_ALTERNATIVES
from cluster_api.proto.generation_pb2 import Logprobs
from cluster_api.proto.worker_pb2 import Canary, Commands, Load, Report, SnapshotInfo, Step
from cluster_api.proto.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from engine_host.reporter import HEARTBEAT_SECONDS
from engine_host.session import RouterSession

HOST, NUM_SNAPSHOTS, NUM_CANARY_TOKENS = "127.0.0.1", 200, 4
BUSY_STEP_SECONDS = 0.02
LIKELIEST = Logprobs(
    token_ids=range(NUM_ALTERNATIVES), values=[-1.0 - rank for rank in range(NUM_ALTERNATIVES)]
)
CANARY = Canary(steps=[LIKELIEST] * NUM_CANARY_TOKENS, ran_alone=True, is_repeatable=True)


def draw_snapshot() -> SnapshotInfo:
    length = random.randrange(1000, 200_000)
    return SnapshotInfo(key=os.urandom(16), anchor=os.urandom(16), num_tokens=length)


class ReportingWorkers(WorkerServicer):
    """Each session is a worker. A report has its load and a step, and one a second a snapshot.

    A busy worker steps 50 times a second for another router, and its streams change with each
    snapshot. Any other makes a report of each heartbeat.
    """

    def __init__(self, is_busy: bool) -> None:
        self._numbers, self._hardware, self._is_busy = count(), Hardware(), is_busy
        self.counts = {"reports": 0, "canaries": 0}

    async def Session(self, batches: AsyncIterator[Commands], _: Any) -> AsyncIterator[Report]:
        number, asked = next(self._numbers), asyncio.Event()
        role = "prefill" if number % 4 == 3 else "decode"
        hello = getattr(self._hardware, role).hello(f"{role}-{number}", role)
        hello.first_canary.CopyFrom(CANARY)
        parked = deque(draw_snapshot() for _ in range(NUM_SNAPSHOTS))

        async def read() -> None:
            async for batch in batches:
                if any(command.canary for command in batch.commands):
                    asked.set()

        reader = asyncio.create_task(read())
        sent: list[Report] = []
        session = RouterSession(sent.append)
        session.report.MergeFrom(Report(hello=hello, stored=parked))
        session.flush(0.0)
        yield sent.pop()
        period = BUSY_STEP_SECONDS if self._is_busy else HEARTBEAT_SECONDS
        due_at, num_steps = time.monotonic() + random.uniform(0, HEARTBEAT_SECONDS), 1
        num_streams = random.randrange(1, 32)
        while not reader.done():
            await asyncio.sleep(due_at - time.monotonic())
            due_at, num_steps = due_at + period, num_steps + 1
            has_snapshot = num_steps % round(1 / period) == 0
            if has_snapshot or not self._is_busy:
                num_streams = random.randrange(1, 32)
            step = Step(num_decodes=num_streams, num_decode_pairs=100_000 * num_streams)
            step.seconds = period if self._is_busy else self._hardware.decode.time_step(step)[0]
            load = Load(num_running=num_streams, capacity_bytes=10**11, used_bytes=10**10)
            report = session.report = Report(step=step, load=load)
            if has_snapshot:
                parked.append(draw_snapshot())
                report.stored.append(parked[-1])
                report.evicted.append(parked.popleft().key)
            if asked.is_set():
                asked.clear()
                report.canary.CopyFrom(CANARY)
                self.counts["canaries"] += 1
            session.flush(num_steps * period)
            if sent:
                self.counts["reports"] += 1
                yield sent.pop()


async def serve_workers(num_workers: int, is_busy: bool, pipe: Connection) -> None:
    """Sends their addresses. When asked, sends their counts."""
    collect_seldom()
    server, workers = grpc.aio.server(), ReportingWorkers(is_busy)
    add_WorkerServicer_to_server(workers, server)
    ports = [server.add_insecure_port(f"{HOST}:0") for _ in range(num_workers)]
    await server.start()
    pipe.send([f"{HOST}:{port}" for port in ports])
    await asyncio.to_thread(pipe.recv)
    pipe.send(workers.counts)
    await server.wait_for_termination()

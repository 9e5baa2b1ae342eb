"""The router's streams to workers that all speak at once."""

import asyncio
from collections import defaultdict
from itertools import count

import grpc

from cluster_api.config import Config
from cluster_api.proto.worker_pb2 import Hello, Report
from cluster_api.proto.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from router.workers import connections
from router.workers.fleet import Fleet

NUM_WORKERS, NUM_REPORTS = 8, 5


class WorkersWithTwoAddresses(WorkerServicer):
    def __init__(self):
        self.numbers = count()

    async def Session(self, batches, context):
        yield Report(is_busy=True)
        yield Report(hello=Hello(worker_id=str(next(self.numbers) % NUM_WORKERS)), sequence=1)
        for sequence in range(2, NUM_REPORTS + 1):
            yield Report(sequence=sequence)
        async for _ in batches:
            pass


async def test_reports_that_wait_their_turn_keep_their_order_and_a_worker_joins_once(monkeypatch):
    monkeypatch.setattr(connections, "_REPORT_SECONDS_PER_TURN", 1e-9)
    server, fleet, heard = grpc.aio.server(), Fleet(), defaultdict(list)
    add_WorkerServicer_to_server(WorkersWithTwoAddresses(), server)
    ports = [server.add_insecure_port("127.0.0.1:0") for _ in range(2 * NUM_WORKERS)]
    await server.start()
    fleet.add_inspector(lambda worker, report: heard[worker.id].append(report.sequence))
    streams = connections.WorkerConnections(Config(), fleet)
    streams.set_addresses(f"127.0.0.1:{port}" for port in ports)
    try:
        async with asyncio.timeout(30):
            while sum(map(len, heard.values())) < NUM_WORKERS * NUM_REPORTS:
                assert fleet.workers.keys() == heard.keys()
                await asyncio.sleep(0)
    finally:
        await streams.close()
        await server.stop(None)
    assert heard == {str(number): [1, 2, 3, 4, 5] for number in range(NUM_WORKERS)}
    assert fleet.connected() == []

"""Gateways' relays over the router's real service, with one scripted worker behind each router."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from cluster_api.channels import open_server
from cluster_api.config import Config
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.router_pb2 import GetClusterRequest
from cluster_api.proto.router_pb2_grpc import add_RouterServicer_to_server
from cluster_api.tokens import as_output
from gateway.relay import Relay
from router.autoscale.scaler import Autoscaler
from router.observe.monitor import Monitor
from router.observe.roster import Roster
from router.scheduling.dispatcher import Dispatcher
from router.service import RouterService
from router.workers.connections import WorkerConnections
from router.workers.fleet import Fleet
from tests.support.cluster import HOST, free_port
from tests.support.scripted import ScriptedWorker, right_answer


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    monkeypatch.setattr("gateway.relay._BALANCE_SECONDS", 0.02)


class LiveRouter:
    def __init__(self, port, has_worker=True):
        config, fleet = Config(), Fleet()
        scaler, roster = Autoscaler(config, fleet, 0, print), Roster(config, fleet, "", int)
        parts = Dispatcher(config, fleet), WorkerConnections(config, fleet)
        self.service = RouterService(
            config, fleet, *parts, Monitor(config, fleet, 0), scaler, roster
        )
        self.worker = ScriptedWorker(fleet, "d") if has_worker else None
        self.server = open_server(config, port)
        add_RouterServicer_to_server(self.service, self.server)

    async def count_gateways(self):
        return (await self.service.GetCluster(GetClusterRequest(is_probe=True), None)).num_gateways


@asynccontextmanager
async def site(ports, num_gateways):
    """Yields a function that starts a router, the relays, and what they have delivered."""
    config, outputs = Config(gateway={"routers": [f"{HOST}:{port}" for port in ports]}), []
    async with AsyncExitStack() as stack, asyncio.timeout(30):

        async def start(port, **options):
            router = LiveRouter(port, **options)
            await router.server.start()
            stack.push_async_callback(router.server.stop, None)
            return router

        relays = [Relay(config, outputs.extend) for _ in range(num_gateways)]
        try:
            yield start, relays, outputs
        finally:
            for relay in relays:
                relay.close()


async def until_gateways(counts):
    while [await router.count_gateways() for router in counts] != list(counts.values()):
        await asyncio.sleep(0.005)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def ask(relays, name):
    for number, relay in enumerate(relays):
        sampling = pb.Sampling(max_tokens=5)
        relay.submit(
            pb.GenerateRequest(request_id=f"{name}{number}", token_ids=[1], sampling=sampling)
        )


def tokens_of(outputs, request_id):
    own = (each for each in map(as_output, outputs) if each.request_id == request_id)
    return [token for each in own for token in each.token_ids]


async def test_gateways_spread_over_the_routers_and_return_to_one_that_comes_back():
    ports = free_port(), free_port()
    async with site(ports, 4) as (start, _, _):
        first, second = [await start(port) for port in ports]
        await until_gateways({first: 2, second: 2})
        await second.server.stop(None)
        await until_gateways({first: 4})
        await until_gateways({first: 2, await start(ports[1]): 2})


@pytest.mark.parametrize("is_lost", [False, True])
async def test_open_requests_stay_with_the_router_that_a_gateway_leaves(is_lost):
    ports = free_port(), free_port()
    async with site(ports, 2) as (start, relays, outputs):
        first = await start(ports[0])
        ask(relays, "old")
        await until(lambda: len(first.worker.received("submit")) == 2)
        first.worker.run()
        second = await start(ports[1])
        await until_gateways({first: 1, second: 1})
        ask(relays, "new")
        await until(lambda: len(first.worker.received("submit")) == 3)
        await until(lambda: second.worker.received("submit"))
        assert not first.worker.received("abort") and len(second.worker.received("submit")) == 1
        if is_lost:
            await first.server.stop(None)
        while sum(bool(as_output(each).finish) for each in outputs) < 4:
            for router in (first, second):
                router.worker.run()
            await asyncio.sleep(0.005)
        for name in ("old0", "old1", "new0", "new1"):
            assert tokens_of(outputs, name) == right_answer(5)


async def test_no_gateway_moves_to_a_router_that_reaches_fewer_workers():
    ports = free_port(), free_port()
    async with site(ports, 2) as (start, _, _):
        first = await start(ports[0])
        await until_gateways({first: 2})
        blind = await start(ports[1], has_worker=False)
        await asyncio.sleep(0.3)
        assert await blind.count_gateways() == 0


async def test_gateways_spread_behind_one_balanced_address():
    ports, front, targets = (free_port(), free_port()), free_port(), []

    async def copy(reader, writer):
        try:
            while data := await reader.read(65536):
                writer.write(data)
        finally:
            writer.close()

    async def forward(reader, writer):
        targets.append(port := targets.pop(0))
        back, forth = await asyncio.open_connection(HOST, port)
        await asyncio.gather(copy(reader, forth), copy(back, writer), return_exceptions=True)

    targets.append(ports[0])
    balancer = await asyncio.start_server(forward, HOST, front)
    async with site([front], 2) as (start, _, _):
        first = await start(ports[0])
        await until_gateways({first: 2})
        second = await start(ports[1])
        targets.append(ports[1])
        await until_gateways({first: 1, second: 1})
    balancer.close()

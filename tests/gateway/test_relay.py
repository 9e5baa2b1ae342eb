"""The gateway's relay over real gRPC, to routers that are scripted."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from cluster_api.channels import open_server
from cluster_api.config import Config
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.router_pb2 import RelayOutputs
from cluster_api.proto.router_pb2_grpc import RouterServicer, add_RouterServicer_to_server
from cluster_api.tokens import as_output, pack_outputs
from gateway.relay import Relay
from tests.support.cluster import HOST, free_port


class FlakyRouter(RouterServicer):
    """Each stream gives its first request so many tokens, and then breaks."""

    def __init__(self, tokens_per_stream):
        self.tokens_per_stream, self.requests = tokens_per_stream, []

    async def Relay(self, batches, context):
        yield RelayOutputs()
        request = (await anext(aiter(batches))).requests[0]
        self.requests.append(request)
        start = len(request.output_token_ids)
        for token in range(start, start + self.tokens_per_stream):
            output = pb.Output(request_id=request.request_id, token_ids=[token])
            output.reuse.num_cached_tokens = start
            output.finish = pb.FINISH_LENGTH if token == 9 else pb.FINISH_NONE
            is_plain = token > start and not output.finish
            yield pack_outputs([(request.request_id, token) if is_plain else output])


async def relay_through(router, failover_seconds=60, **fields):
    port, outputs = free_port(), []
    addresses = [f"{HOST}:{free_port()}", f"{HOST}:{port}"]
    config = Config(gateway={"routers": addresses}, health={"failover_seconds": failover_seconds})
    async with AsyncExitStack() as stack, asyncio.timeout(30):
        if router:
            server = open_server(config, port)
            add_RouterServicer_to_server(router, server)
            await server.start()
            stack.push_async_callback(server.stop, 0)
        relay = Relay(config, lambda items: outputs.extend(map(as_output, items)))
        stack.callback(relay.close)
        relay.submit(pb.GenerateRequest(request_id="r", token_ids=[1], **fields))
        while not (outputs and outputs[-1].finish):
            await asyncio.sleep(0.01)
    return outputs


async def test_request_goes_on_with_its_tokens_its_seed_and_the_time_that_is_left():
    router = FlakyRouter(2)
    outputs = await relay_through(router, timeout_seconds=100)
    assert [token for output in outputs for token in output.token_ids] == list(range(10))
    assert sum(output.HasField("reuse") for output in outputs) == 1
    first, *_, last = router.requests
    assert first.sampling.HasField("seed") and first.sampling.seed == last.sampling.seed
    assert 0 < last.timeout_seconds < first.timeout_seconds


async def test_request_that_keeps_killing_routers_is_failed():
    router = FlakyRouter(0)
    (output,) = await relay_through(router)
    assert output.error.code == pb.Error.INTERNAL and len(router.requests) == 3


@pytest.mark.parametrize(
    ("limits", "code"),
    [
        ({"failover_seconds": 0.2}, pb.Error.UNAVAILABLE),
        ({"timeout_seconds": 0.2}, pb.Error.DEADLINE),
    ],
)
async def test_request_does_not_wait_for_a_router_forever(limits, code):
    (output,) = await relay_through(None, **limits)
    assert output.error.code == code

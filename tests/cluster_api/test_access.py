import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from cluster_api.access import Access, Caller, check_exposure, with_cluster_secret
from cluster_api.channels import open_channel, open_server
from cluster_api.config import Config
from cluster_api.errors import UserError
from cluster_api.guard import MAX_TENANT_MESSAGE_BYTES
from cluster_api.message_counts import MAX_ENTRIES, MAX_VALUES
from cluster_api.proto import router_pb2, router_pb2_grpc, text_pb2, text_pb2_grpc
from cluster_api.proto.generation_pb2 import GenerateRequest, Output
from tests.support.certificates import write_certificate
from tests.support.cluster import free_port

KEYS = {
    "tenants": {
        "red": {"keys": ["red-key"], "priority": -5},
        "blue": {"keys": ["blue-key"], "requests_per_minute": 0.01, "burst": 2},
    },
    "admin_key": "admin-key",
    "cluster_secret": "secret",
}


class Recorder(router_pb2_grpc.RouterServicer):
    def __init__(self):
        self.seen = []

    async def Generate(self, request, context):
        self.seen.append(request)
        yield Output(request_id=request.request_id)

    async def Chat(self, request, context):
        self.seen.append(request)
        yield text_pb2.ChatOutput()

    async def Cancel(self, request, context):
        self.seen.append(request)
        return router_pb2.CancelResponse()

    async def Relay(self, request_iterator, context):
        yield router_pb2.RelayOutputs()


@asynccontextmanager
async def serving(security, longest_context=0):
    port, recorder = free_port(), Recorder()
    server = open_server(Config(security=security), port, longest_context=lambda: longest_context)
    router_pb2_grpc.add_RouterServicer_to_server(recorder, server)
    text_pb2_grpc.add_TextServicer_to_server(recorder, server)
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)

    async def unlisted(request, context):
        return b""

    methods = {"Unlisted": grpc.unary_unary_rpc_method_handler(unlisted)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.New", methods)])
    await server.start()
    try:
        yield f"127.0.0.1:{port}", recorder.seen
    finally:
        await server.stop(None)


def bearer(key):
    return [("authorization", f"Bearer {key}")]


async def generate(channel, key, **fields):
    call = router_pb2_grpc.RouterStub(channel).Generate(
        GenerateRequest(**fields), metadata=bearer(key)
    )
    return [output async for output in call]


async def code_of(awaitable):
    try:
        await asyncio.wait_for(awaitable, 20)
    except grpc.aio.AioRpcError as error:
        return error.code().name
    return "OK"


async def relay_code(channel, **options):
    # Left open for writing: gRPC reports a half-close on a dead channel as a local cancel.
    return await code_of(router_pb2_grpc.RouterStub(channel).Relay(**options).read())


async def test_each_method_takes_only_its_own_kind_of_key():
    async with serving(KEYS) as (address, _), open_channel(Config(), address) as channel:
        unlisted = channel.unary_unary("/test.New/Unlisted")
        assert await code_of(generate(channel, "wrong")) == "UNAUTHENTICATED"
        assert await code_of(generate(channel, "red-key")) == "OK"
        assert await relay_code(channel, metadata=bearer("admin-key")) == "UNAUTHENTICATED"
        assert await code_of(unlisted(b"", metadata=bearer("red-key"))) == "PERMISSION_DENIED"
        assert await code_of(unlisted(b"", metadata=bearer("admin-key"))) == "OK"
        check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert await code_of(check) == "OK"
        async with open_channel(Config(security=KEYS), address) as component:
            assert await relay_code(component) == "OK"


async def test_a_tenants_message_is_measured_before_it_is_parsed():
    async with serving({}) as (address, seen), open_channel(Config(), address) as channel:
        for method in ("Generate", "Cancel", "GetCluster"):
            call = channel.unary_unary(f"/baton.v1.Router/{method}")
            for size, said in [(MAX_TENANT_MESSAGE_BYTES + 1, "over 16 MiB"), (1, "Error parsing")]:
                with pytest.raises(grpc.aio.AioRpcError, match=f"(?s)INVALID_ARGUMENT.*{said}"):
                    await call(b"\xff" * size)
        assert not seen
        assert await generate(channel, "", packed_token_ids=bytes(MAX_TENANT_MESSAGE_BYTES - 9))


@pytest.mark.parametrize(("context", "code"), [(1 << 20, "INVALID_ARGUMENT"), (1 << 22, "OK")])
async def test_a_prompt_is_parsed_only_if_some_workers_context_comes_near_it(context, code):
    async with serving({}, context) as (address, _), open_channel(Config(), address) as channel:
        assert await code_of(generate(channel, "", token_ids=bytes(MAX_VALUES + 1))) == code


async def test_a_chat_of_too_many_messages_is_never_parsed():
    one = text_pb2.ChatRequest(messages=[{}])
    async with serving({}) as (address, seen), open_channel(Config(), address) as channel:
        chat = channel.unary_stream("/baton.v1.Text/Chat")
        with pytest.raises(grpc.aio.AioRpcError, match=r"(?s)INVALID_ARGUMENT.*messages: "):
            await chat(one.SerializeToString() * (MAX_ENTRIES + 1)).read()
        await chat(one.SerializeToString()).read()
        assert seen == [one]


async def test_a_tenant_gets_its_own_salt_priority_ids_and_rate():
    async with serving(KEYS) as (address, seen), open_channel(Config(), address) as channel:
        (output,) = await generate(channel, "red-key", request_id="a", priority=-100)
        await generate(channel, "blue-key", request_id="a", priority=3)
        cancel = router_pb2.CancelRequest(request_id="a")
        await router_pb2_grpc.RouterStub(channel).Cancel(cancel, metadata=bearer("blue-key"))
        red, blue, cancelled = seen
        assert output.request_id == "a"
        assert (red.tenant, red.priority, blue.tenant, blue.priority) == ("red", -5, "blue", 3)
        assert red.cache_salt != blue.cache_salt
        assert red.request_id != blue.request_id == cancelled.request_id
        assert await code_of(generate(channel, "red-key", tenant="blue")) == "INVALID_ARGUMENT"
        assert await code_of(generate(channel, "blue-key")) == "OK"
        assert await code_of(generate(channel, "blue-key")) == "RESOURCE_EXHAUSTED"


async def test_tls_links_reach_only_a_trusted_certificate(tmp_path):
    ours, theirs = write_certificate(tmp_path / "ours"), write_certificate(tmp_path / "theirs")
    async with serving({"tls": ours}) as (address, _):
        for tls, expected in ((ours, "OK"), (theirs, "UNAVAILABLE"), ({}, "UNAVAILABLE")):
            async with open_channel(Config(security={"tls": tls}), address) as channel:
                assert await relay_code(channel) == expected
    with pytest.raises(UserError, match="cannot load"):
        open_server(Config(security={"tls": {**ours, "key_file": theirs["key_file"]}}), free_port())


def test_no_choice_of_salt_reaches_another_tenant():
    reds = {Caller("red").salt(salt) for salt in ("", "x")}
    for caller in (Caller(), Caller("blue"), Caller("re")):
        assert not reds & {caller.salt(salt) for salt in ("", "x", "d", "d\0", "red", *reds)}


def test_the_rate_limit_refills_and_says_when():
    tenants = {"t": {"keys": ["k"], "requests_per_minute": 60, "burst": 2}}
    access = Access(Config(security={"tenants": tenants}).security)
    waits = [access.take_turn(access.identify("k"), now) for now in (10, 10, 10.25, 11)]
    assert waits == [0, 0, pytest.approx(0.75), 0]


@pytest.mark.parametrize(
    ("host", "security", "component", "missing"),
    [
        ("127.0.0.1", {}, "router", None),
        ("::1", {}, "gateway", None),
        ("0.0.0.0", {}, "gateway", "api_key"),
        ("0.0.0.0", {"cluster_secret": "s"}, "router", "api_key"),
        ("0.0.0.0", {"api_key": "k"}, "router", "cluster_secret"),
        ("127.0.0.1", {"api_key": "k"}, "router", "cluster_secret"),
        ("0.0.0.0", {}, "decode", "cluster_secret"),
        ("0.0.0.0", {"cluster_secret": "s"}, "decode", None),
        ("0.0.0.0", {"allow_unauthenticated": True}, "router", None),
    ],
)
def test_serving_strangers_must_be_asked_for(host, security, component, missing):
    config = Config(host=host, security=security)
    if missing is None:
        assert check_exposure(config, component) is None
    else:
        with pytest.raises(UserError, match=missing):
            check_exposure(config, component)


def test_a_launcher_makes_up_the_secret_only_beside_keys():
    assert with_cluster_secret(Config()).security.cluster_secret is None
    assert with_cluster_secret(Config(security={"api_key": "k"})).security.cluster_secret

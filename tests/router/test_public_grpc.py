import subprocess
import sys

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.router_pb2 import CancelRequest, GetClusterRequest
from cluster_api.proto.router_pb2_grpc import RouterStub
from tests.support.answers import complete
from tests.support.programs import REPOSITORY


@pytest.fixture
def channel(cluster):
    with grpc.insecure_channel(cluster.grpc_address) as opened:
        yield opened


def test_the_example_client_prints_what_the_gateway_answers(cluster):
    command = [sys.executable, REPOSITORY / "examples/grpc_client.py", cluster.grpc_address, "Hi"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed == "".join(map(chr, complete(cluster, list(b"Hi"), max_tokens=32).tokens)) + "\n"


def test_cancel_ends_a_stream(channel):
    router, sampling = RouterStub(channel), pb.Sampling(max_tokens=50_000, ignore_eos=True)
    stream = router.Generate(pb.GenerateRequest(request_id="r1", token_ids=[65], sampling=sampling))
    next(output for output in stream if output.token_ids)
    assert router.Cancel(CancelRequest(request_id="r1")).cancelled
    assert list(stream)[-1].finish == pb.FINISH_CANCELLED
    assert not router.Cancel(CancelRequest(request_id="r1")).cancelled


def test_a_grammar_holds_from_the_first_token(channel):
    sampling = pb.Sampling(max_tokens=3, regex="[0-9]{3}")
    stream = RouterStub(channel).Generate(pb.GenerateRequest(token_ids=[65], sampling=sampling))
    assert bytes(token for output in stream for token in output.token_ids).isdigit()


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"token_ids": [10**6]},
        {"packed_token_ids": b"abc"},
        {"token_ids": [65], "sampling": pb.Sampling(temperature=-1)},
        {"token_ids": [65], "sampling": pb.Sampling(regex="(")},
        {"token_ids": [65], "engine_request": [b"x"]},
    ],
)
def test_a_bad_request_is_an_invalid_argument(channel, fields):
    with pytest.raises(grpc.RpcError) as raised:
        list(RouterStub(channel).Generate(pb.GenerateRequest(**fields), timeout=60))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_health_reflection_and_the_cluster_view(channel):
    status = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status
    assert status == health_pb2.HealthCheckResponse.SERVING
    assert "baton.v1.Router" in ProtoReflectionDescriptorDatabase(channel).get_services()
    workers = RouterStub(channel).GetCluster(GetClusterRequest()).workers
    assert sorted(worker.role for worker in workers) == ["decode", "prefill"]

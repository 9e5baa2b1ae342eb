"""`baton-client` against real routers, and installed alone."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import grpc
import pytest
from baton_client import AsyncClient, Client, GenerateRequest, Output, Sampling
from baton_client.continuation import Continuation
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.answers import prompt_of
from tests.support.cluster import HOST, baton, component, free_port
from tests.support.programs import REPOSITORY, program

UNAVAILABLE, EXHAUSTED = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.RESOURCE_EXHAUSTED
SAMPLING = Sampling(max_tokens=100, temperature=1, seed=5, ignore_eos=True)
REQUEST = GenerateRequest(token_ids=prompt_of(40), sampling=SAMPLING)


def test_every_router_is_tried_at_once_and_then_patience_runs_out():
    answer = Continuation(REQUEST, 3, patience_seconds=0)
    assert [answer.pause_after(UNAVAILABLE) for _ in range(3)] == [0, 0, None]


def test_only_an_answer_that_has_begun_waits_out_an_overload_and_none_repeats_a_bad_request():
    answer = Continuation(GenerateRequest(token_ids=[1]), 1, patience_seconds=9)
    assert answer.request.sampling.HasField("seed") and answer.pause_after(EXHAUSTED) is None
    answer.note(Output(token_ids=[7]))
    assert answer.pause_after(EXHAUSTED) > 0 and answer.request.output_token_ids == [7]
    assert answer.pause_after(grpc.StatusCode.INVALID_ARGUMENT) is None


@pytest.mark.parametrize("name", ["generation_pb2.py", "text_pb2.py"])
def test_the_clients_messages_are_the_servers(name):
    ours = (REPOSITORY / "clients/python/baton_client" / name).read_text()
    theirs = (REPOSITORY / "cluster_api/proto" / name).read_text()
    assert ours.replace("from baton_client import", "from cluster_api.proto import") == theirs


@pytest.mark.parametrize("project", ["pyproject.toml", "clients/python/pyproject.toml"])
def test_the_oldest_protobuf_that_is_allowed_loads_the_messages(project):
    stub = (REPOSITORY / "cluster_api/proto/generation_pb2.py").read_text()
    (generator,) = re.findall(r"Protobuf Python Version: (\S+)", stub)
    assert f'"protobuf>={generator}"' in (REPOSITORY / project).read_text()


@pytest.fixture
def doomed(cluster, tmp_path, monkeypatch):
    """The address and process of a second router, which clients try first."""
    monkeypatch.setattr("random.sample", lambda routers, _: routers)
    port, workers = free_port(), [f"--worker={each['address']}" for each in cluster.workers()]
    settings = f"--config={cluster.folder / 'config.json'}", f"--port={port}"
    with (
        component(tmp_path, "router", "router", *settings, *workers),
        grpc.insecure_channel(f"{HOST}:{port}") as channel,
    ):
        check = health_pb2_grpc.HealthStub(channel).Check
        check(health_pb2.HealthCheckRequest(), wait_for_ready=True, timeout=60)
        with Client(f"{HOST}:{port}", patience_seconds=60) as client:
            list(client.generate(GenerateRequest(token_ids=[65], sampling={"max_tokens": 1})))
        yield f"{HOST}:{port}", int((tmp_path / "router.pid").read_text())


def expected_tokens(cluster):
    with Client(cluster.grpc_address) as client:
        return [token for output in client.generate(REQUEST) for token in output.token_ids]


def take(output, tokens, placements, pid):
    placements += [output.placement] * output.HasField("placement")
    if not tokens and output.token_ids:
        os.kill(pid, signal.SIGKILL)
    tokens += output.token_ids


def test_a_stream_goes_on_exactly_through_another_router(cluster, doomed):
    (address, pid), tokens, placements = doomed, [], []
    with Client([address, cluster.grpc_address]) as client:
        for output in client.generate(REQUEST):
            take(output, tokens, placements, pid)
    assert len(placements) == 2 and tokens == expected_tokens(cluster)


async def test_so_does_an_async_stream(cluster, doomed):
    (address, pid), tokens, placements = doomed, [], []
    async with AsyncClient([address, cluster.grpc_address]) as client:
        async for output in client.generate(REQUEST):
            take(output, tokens, placements, pid)
    assert len(placements) == 2 and tokens == expected_tokens(cluster)


def test_the_wheel_runs_its_example_with_only_grpcio_and_protobuf(cluster, tmp_path):
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=outside, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    uv = shutil.which("uv", path=REPOSITORY / ".tools" / "uv" / "bin") or program("uv")
    shutil.copytree(REPOSITORY / "clients/python", tmp_path / "source")
    shutil.copy(REPOSITORY / "examples/client.py", tmp_path)
    run(
        uv,
        "build",
        "source",
        "-o",
        "dist",
        "--offline",
        "--no-build-isolation",
        "-p",
        sys.executable,
    )
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    (wheel,), (packages,) = tmp_path.glob("dist/*.whl"), tmp_path.glob("env/lib/*/site-packages")
    run(uv, "pip", "install", "--offline", "--no-deps", "-p", "env/bin/python", wheel)
    for name in ("grpc", "google", "typing_extensions.py"):  # grpcio itself needs the last
        (packages / name).symlink_to(Path(sysconfig.get_path("purelib"), name))
    assert (packages / "baton_client/py.typed").exists()
    assert run("env/bin/python", "client.py", cluster.grpc_address).count(",") == 31


def test_the_demo_shows_a_handoff_and_then_resumed_turns(cluster):
    run = baton("demo", f"--url={cluster.url}")
    assert run.returncode == 0, run.stderr
    first, *later = run.stdout.splitlines()[1:4]
    assert "handoff" in first and " 0.0 MB" not in first
    assert all("resumed" in row for row in later), run.stdout

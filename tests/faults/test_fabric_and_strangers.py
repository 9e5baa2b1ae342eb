"""`baton doctor --fabric`, and workers that run another model than the gateway."""

import json
import re
import shutil
from contextlib import suppress
from itertools import permutations

import httpx
import pytest

from k3_cpu.checkpoints.store import ensure_checkpoint
from tests.support.cluster import HOST, START_SECONDS, baton, component, free_port, wait_for

pytestmark = pytest.mark.engine


def test_doctor_times_a_checked_transfer_between_each_pair(rig):
    parked = rig.total("parked_bytes")
    run = baton("doctor", "--fabric", f"--url={rig.url}", "--json")
    assert run.returncode == 0, run.stdout + run.stderr
    links = json.loads(run.stdout)["links"]
    pairs = [(link["source"], link["receiver"]) for link in links]
    assert pairs == sorted(permutations(rig.view(), 2))
    assert all(link["transport"] == "tcp" and link["bytes_per_second"] > 0 for link in links)
    rig.await_idle()
    assert rig.total("parked_bytes") <= parked


def test_doctor_names_the_pair_whose_transfer_fails(rig):
    rig.sabotage("fail a read", "decode-1")
    run = baton("doctor", "--fabric", f"--url={rig.url}", "--worker=decode-1")
    assert run.returncode == 1 and "3 of 4 transfers passed" in run.stdout, run.stdout + run.stderr
    (row,) = [line.split() for line in run.stdout.splitlines() if "FAIL" in line]
    assert row[1].startswith("decode-1")
    assert "no worker" in baton("doctor", "--fabric", f"--url={rig.url}", "--worker=x").stderr


def test_workers_of_another_model_get_no_request_and_say_why(rig, tmp_path):
    """To a second router, whose gateway has another model, the rig's workers are the strangers."""
    model, no_weights = tmp_path / "model", shutil.ignore_patterns("*.safetensors")
    shutil.copytree(ensure_checkpoint("k3-mini"), model, ignore=no_weights)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"hidden_size": 512}))
    router_port, gateway_port = free_port(), free_port()
    workers = [f"--worker={worker['address']}" for worker in rig.workers()]
    gateway = f"--port={gateway_port}", f"--router={HOST}:{router_port}", f"--model={model}"
    http = httpx.Client(base_url=f"http://{HOST}:{gateway_port}", timeout=60, trust_env=False)

    def are_turned_away():
        with suppress(httpx.TransportError):
            listed = http.get("/v1/cluster").json().get("workers", ())
            return [each["state"] for each in listed] == ["unhealthy"] * len(workers) and listed

    with (
        component(tmp_path, "router", "router", f"--port={router_port}", *workers),
        component(tmp_path, "gateway", "gateway", *gateway),
    ):
        for status in wait_for(are_turned_away, START_SECONDS, "the workers to be turned away"):
            assert re.search("its architecture is .* the gateway's is .*512 wide", status["detail"])
        assert http.get("/ready").status_code == 503
        answer = http.post("/v1/completions", json={"prompt": "a"})
        assert answer.status_code == 503 and "no worker runs this gateway's model" in answer.text
        assert rig.answer(rig.body(max_tokens=2)).error == ""

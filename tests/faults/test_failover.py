"""Streams whose worker or router ends."""

import json
import signal

import pytest

from tests.faults.rig import WORKERS, assert_undisturbed
from tests.support.cluster import baton, component, wait_for

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("sampling", ["greedy", "seeded", "schema"])
def test_killed_decode_worker_changes_no_token(rig, sampling):
    body = rig.body(sampling)
    expected, running = rig.answer(body), rig.begin_slowly(body)
    rig.strike(running.decode)
    num_before = len(running.stream.tokens)
    rig.mend()
    assert_undisturbed(running.end(), expected)
    assert num_before < len(expected.tokens) - 10
    assert running.decode not in rig.view()


@pytest.mark.parametrize("by_signal", [True, False], ids=["SIGTERM", "baton drain"])
def test_drain_moves_streams_without_computing_them_again(rig, by_signal):
    bodies = [rig.body(name, max_tokens=150, min_tokens=150) for name in ("seeded", "schema")]
    expected = [rig.answer(body) for body in bodies]
    streams = [rig.begin_slowly(body) for body in bodies]
    leaving = streams[0].decode

    def computed_by_others():
        urls = rig.http.get("/v1/cluster").json()["metrics_urls"]
        lines = [line for url in urls for line in rig.http.get(url).text.splitlines()]
        name = 'baton_worker_computed_tokens_total{phase="prefill"}'
        return sum(float(line.split()[1]) for line in lines if line.startswith(name))

    before = computed_by_others()
    if by_signal:
        rig.strike(leaving, signal.SIGTERM)
        wait_for(lambda: leaving not in rig.view(), what="the worker to exit")
    else:
        drained = baton("drain", leaving, "--url", rig.url, "--json")
        assert json.loads(drained.stdout)["worker"] == leaving and leaving not in rig.view()
    assert not streams[0].stream.finish
    rig.mend()
    for running, answer in zip(streams, expected, strict=True):
        assert_undisturbed(running.end(), answer)
    assert computed_by_others() <= before + 2


def test_drain_of_an_unknown_worker_says_so(rig):
    refused = baton("drain", "nobody", "--url", rig.url)
    assert refused.returncode == 1 and "no worker is called 'nobody'" in refused.stderr


def test_request_that_kills_two_workers_ends_in_an_error_event(rig):
    running = rig.begin_slowly(rig.body())
    pids = set(map(rig.pid, WORKERS))
    rig.sabotage("die at a request")
    rig.strike(running.decode)
    stream = running.end()
    rig.mend()
    assert "two workers failed" in stream.error and stream.finish in ("", "error")
    rig.await_whole()
    assert len(pids & set(map(rig.pid, WORKERS))) == 1


def test_stream_goes_on_through_another_router_and_back(rig, tmp_path):
    body = rig.body("seeded", max_tokens=200)
    expected = rig.answer(body)
    workers = [f"--worker={worker['address']}" for worker in rig.workers()]
    flags = f"--config={rig.folder}/config.json", f"--port={rig.spare_router_port}", *workers
    with component(tmp_path, "spare", "router", *flags) as spare:
        wait_for(lambda: "serving" in spare.log.read_text(), what="the second router")
        running = rig.begin_slowly(body)
        with rig.frozen("router"):
            num_before = len(running.stream.tokens)
            wait_for(lambda: len(running.stream.tokens) > num_before + 5, what="more tokens")
        spare.signal(signal.SIGKILL)
    assert not running.stream.finish
    rig.mend()
    assert_undisturbed(running.end(), expected)


def test_stream_waits_for_its_only_router_to_restart(rig):
    body = rig.body("schema")
    expected, running = rig.answer(body), rig.begin_slowly(body)
    rig.strike("router")
    rig.mend()
    assert_undisturbed(running.end(), expected)


def test_rollout_to_another_layout_finishes_the_stream_and_mixes_no_pair(rig):
    file = rig.folder / "config.json"
    original, running = file.read_text(), rig.begin_slowly(rig.body(max_tokens=600))
    old = running.decode
    (other,) = (worker["id"] for worker in rig.workers("decode") if worker["id"] != old)
    config = json.loads(original)
    config["decode"]["vllm_args"] = ["--dtype=bfloat16"]
    try:
        file.write_text(json.dumps(config))
        rig.strike(other, signal.SIGTERM)
        wait_for(lambda: other not in rig.view())
        rig.await_whole()
    finally:
        file.write_text(original)
    (new,) = (worker for worker in rig.workers() if worker["traits"]["dtype"] == "bfloat16")
    failed_pulls = rig.metric("baton_worker_pulls_total", outcome="failed")
    assert "does not pair" in new["detail"] and "cache_layout" in new["detail"]
    assert not running.stream.finish
    rig.strike(old, signal.SIGTERM)
    wait_for(lambda: old not in rig.view())
    rig.mend()
    others = [rig.begin(rig.body(seed=n, max_tokens=4), "disaggregated") for n in range(4)]
    for stream in (each.end() for each in others):
        pair = stream.headers["x-baton-prefill"], stream.headers["x-baton-decode"]
        assert stream.finish == "length" and pair.count(new["id"]) != 1
    assert (running.end().finish, len(running.stream.tokens)) == ("length", 600)
    assert rig.metric("baton_worker_pulls_total", outcome="failed") <= failed_pulls
    rig.strike(new["id"])

"""Streams whose worker or router ends."""

import json
import signal

import httpx
import psutil
import pytest

from baton.chaos.load import SAMPLINGS
from tests.faults.rig import WORKERS, assert_undisturbed
from tests.support.answers import assert_same, complete, fresh_salt, prompt_of
from tests.support.cluster import baton, component, wait_for

pytestmark = pytest.mark.engine


def begin_on(rig, worker_id, bodies, route):
    """Streams, each with its undisturbed answer. Every body has one on that worker, in mid-way."""
    expected, pairs = rig.answers(bodies), []
    for body, answer in zip(bodies, expected, strict=True):
        for _ in range(8):  # those that land on the other worker load it
            pairs.append((running := rig.begin_slowly(body, route, num_tokens=1), answer))
            if running.decode == worker_id:
                break
        assert running.decode == worker_id
    wait_for(lambda: len(running.stream.tokens) >= 5)
    assert all(len(each.stream.tokens) < len(answer.tokens) - 10 for each, answer in pairs)
    return pairs


def test_killed_decode_worker_changes_no_token_greedy_seeded_or_under_a_schema(rig):
    victim = rig.workers("decode")[0]["id"]
    pairs = begin_on(rig, victim, [rig.body(name, 70, max_tokens=60) for name in SAMPLINGS], "auto")
    rig.strike(victim)
    rig.mend()
    for running, expected in pairs:
        assert_undisturbed(running.end(), expected)
    assert victim not in rig.view()


def test_sigterm_moves_streams_and_parked_sessions_without_computing_them_again(rig):
    prompt, salt = prompt_of(200), fresh_salt()
    rig.sabotage("write nothing")  # so that only the drain can put it in the pool
    parked = complete(rig, prompt, "local", salt, max_tokens=1)
    leaving = parked.headers["x-baton-decode"]
    # Or a prefill worker that kept the prompt might compute so short an answer sooner than a pull.
    bodies = [rig.body(name, 70, max_tokens=60) for name in ("seeded", "schema")]
    pairs = begin_on(rig, leaving, bodies, "local")
    urls = rig.http.get("/v1/cluster").json()["metrics_urls"]
    ports = {each.laddr.port for each in psutil.Process(rig.pid(leaving)).net_connections()}
    staying = [url for url in urls if httpx.URL(url).port not in ports]
    assert len(staying) == len(urls) - 1

    def num_prefilled():
        lines = [line for url in staying for line in rig.http.get(url).text.splitlines()]
        name = 'baton_worker_computed_tokens_total{phase="prefill"}'
        return sum(float(line.split()[1]) for line in lines if line.startswith(name))

    before = num_prefilled()
    rig.sabotage("crawl, and linger", leaving)  # a slow exit must not be taken for a hang
    rig.strike(leaving, signal.SIGTERM)
    wait_for(lambda: rig.view().get(leaving, {}).get("running", 0) == 0, what="the streams to go")
    assert not any(running.stream.finish for running, _ in pairs)
    wait_for(lambda: leaving not in rig.view(), what="the worker to leave")
    rig.mend()
    for running, expected in pairs:
        assert_undisturbed(running.end(), expected)
    assert num_prefilled() <= before + len(pairs)
    again = complete(rig, prompt, "local", salt, max_tokens=1)
    assert_same(again, parked)
    assert again.cached == len(prompt) - 1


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


def test_request_that_makes_a_step_raise_fails_alone(rig):
    bodies = [rig.body(seed=seed, max_tokens=80) for seed in range(4)]
    expected = rig.answers(bodies)
    rig.sabotage("crawl")
    # All at once, or each would go to the worker that has lately crawled less.
    streams = [rig.begin(body, "local") for body in bodies]
    wait_for(lambda: all(each.stream.tokens for each in streams), what="the first tokens")
    assert len({each.decode for each in streams}) == 2
    prefill_pid = rig.pid("prefill-0")
    rig.sabotage("crawl, and poison")
    culprit = rig.answer(rig.body() | {"seed": 666})
    rig.mend()
    assert "two workers failed" in culprit.error
    for running, answer in zip(streams, expected, strict=True):
        assert_undisturbed(running.end(), answer)
    wait_for(lambda: rig.pid("prefill-0") != prefill_pid, what="the worker that tried it apart")


def test_stream_goes_on_through_another_router_and_back(rig, tmp_path):
    body = rig.body("seeded")
    workers = [f"--worker={worker['address']}" for worker in rig.workers()]
    flags = f"--config={rig.folder}/config.json", f"--port={rig.spare_router_port}", *workers
    with component(tmp_path, "spare", "router", *flags) as spare:
        expected = rig.answer(body)
        wait_for(lambda: "serving" in spare.log.read_text(), what="the second router")
        running = rig.begin_slowly(body)
        rig.sabotage("creep")
        with rig.frozen("router"):
            num_before = len(running.stream.tokens)
            wait_for(lambda: len(running.stream.tokens) > num_before + 2, what="more tokens")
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
    original, running = file.read_text(), rig.begin_slowly(rig.body(max_tokens=70))
    rig.sabotage("creep", old := running.decode)
    (other,) = (worker["id"] for worker in rig.workers("decode") if worker["id"] != old)
    config = json.loads(original)
    config["decode"]["vllm_args"] = ["--dtype=bfloat16"]
    try:
        file.write_text(json.dumps(config))
        drained = baton("drain", other, "--url", rig.url, "--json")
        assert json.loads(drained.stdout)["worker"] == other and other not in rig.view()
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
    assert (running.end().finish, len(running.stream.tokens)) == ("length", 70)
    assert rig.metric("baton_worker_pulls_total", outcome="failed") <= failed_pulls
    rig.strike(new["id"])

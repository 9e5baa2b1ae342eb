"""Faults between a prefill worker and a decode worker."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.faults.rig import LEASE_SECONDS, assert_undisturbed
from tests.support.answers import fresh_salt
from tests.support.cluster import HOST, baton, free_port, wait_for

pytestmark = pytest.mark.engine

DECODERS = "decode-0", "decode-1"


def ready_ids(rig):
    return {worker["id"] for worker in rig.workers()}


def test_prefill_worker_killed_before_a_transfer_and_back_at_its_address(rig):
    body, (before,) = rig.body(length=400, max_tokens=8), rig.workers("prefill")
    expected = rig.answer(body)
    rig.sabotage("die at a request", "prefill-0")
    assert_undisturbed(rig.answer(body, "disaggregated"), expected)
    rig.await_whole()
    (after,) = rig.workers("prefill")
    assert after["address"] == before["address"] and after["id"] != before["id"]
    again = rig.answer(body, "disaggregated")
    assert_undisturbed(again, expected)
    assert again.headers["x-baton-prefill"] == after["id"]
    assert rig.metric("baton_worker_pulled_bytes_total") > 0


def test_prefill_worker_killed_in_a_transfer_leaves_decode_workers_to_prefill(rig):
    body, pid = rig.body(length=400, max_tokens=8), rig.pid("prefill-0")
    expected = rig.answer(body)
    rig.sabotage(f"signal {pid} {signal.SIGKILL}", *DECODERS)
    assert_undisturbed(rig.answer(body, "disaggregated"), expected)
    rig.mend()
    assert pid not in [worker["pid"] for worker in rig.workers()]
    assert_undisturbed(rig.answer(body, "disaggregated"), expected)


def test_prefill_worker_frozen_before_a_transfer(rig):
    body = rig.body(length=300, max_tokens=8)
    expected = rig.answer(body)
    with rig.frozen("prefill-0"):
        running = rig.begin(body, "disaggregated")
        wait_for(lambda: not rig.workers("prefill"), 10, "the frozen worker to be given up")
        assert_undisturbed(running.end(), expected)


def test_late_write_from_a_woken_peer_cannot_reach_a_new_request(rig):
    abandoned, fresh = rig.body(max_tokens=4), rig.body(seed=1)
    expected, pid = rig.answers([abandoned, fresh]), rig.pid("prefill-0")
    for _ in range(3):  # so that the reads below go out on open connections
        rig.answer(rig.body(max_tokens=1), "disaggregated")
    quarantined = rig.total("quarantined_bytes")
    rig.sabotage(f"signal {pid} {signal.SIGSTOP}", *DECODERS)
    try:
        assert_undisturbed(rig.answer(abandoned, "disaggregated"), expected[0])
        wait_for(lambda: rig.total("quarantined_bytes") > quarantined, what="a quarantine")
        # The blocks that were freed last are handed out first, on whichever worker pulled.
        rig.evict_parked(*DECODERS)
        streams = [rig.begin_slowly(fresh, "local", num_tokens=1) for _ in range(3)]
        assert not any(running.stream.finish for running in streams)
    finally:
        os.kill(pid, signal.SIGCONT)
    wait_for(lambda: rig.total("quarantined_bytes") <= quarantined, 60, "the late reads to end")
    rig.mend()
    for running in streams:
        assert_undisturbed(running.end(), expected[1])


def hang_up_when(rig, body, route, condition):
    """Sends the request by hand, since its headers may never come."""
    text = httpx.Request("POST", rig.url, json=body | {"cache_salt": fresh_salt()}).read()
    head = (
        f"POST /v1/completions HTTP/1.1\r\nhost: baton\r\nx-baton-route: {route}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(text)}\r\n\r\n"
    )
    with socket.create_connection((HOST, rig.port)) as connection:
        connection.sendall(head.encode() + text)
        wait_for(condition, what="the request to reach its stage")


@pytest.mark.parametrize("is_streamed", [True, False], ids=["streamed", "whole"])
@pytest.mark.parametrize("stage", ["queued", "prefill", "handoff", "decode"])
def test_client_that_leaves_frees_everything(rig, stage, is_streamed):
    def running(role):
        return sum(worker["running"] for worker in rig.workers(role))

    order, condition = {
        "queued": ("freeze", lambda: running("prefill")),
        "prefill": ("crawl", lambda: running("prefill") and rig.total("leased_bytes")),
        "handoff": ("slow reads", lambda: not running("prefill") and rig.total("leased_bytes")),
        "decode": ("crawl", lambda: running("decode") and not running("prefill")),
    }[stage]
    rig.sabotage(order)
    body = rig.body(length=3000 if stage == "prefill" else 200, max_tokens=1000, stream=is_streamed)
    hang_up_when(rig, body, "disaggregated", condition)
    wait_for(lambda: not rig.total("running"), 5, "the router to let go")
    rig.mend()
    rig.await_idle(5)


def test_bad_requests_and_aborts_mark_no_worker_unhealthy(rig):
    before, log = ready_ids(rig), rig.folder / "router.log"
    num_departures = log.read_text().count(" left")

    def misbehave(index):
        """With a client of its own: a shared pool can close a socket under another thread."""
        with httpx.Client(base_url=rig.url, timeout=120, trust_env=False) as http:
            too_long = http.post("/v1/completions", json=rig.body(length=5000))
            assert too_long.status_code == 400
            body = rig.body(length=20, seed=index, max_tokens=1000, stream=True)
            with http.stream("POST", "/v1/completions", json=body) as response:
                assert response.status_code == 200

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(misbehave, range(50)))
    rig.await_idle(5)
    assert ready_ids(rig) == before and log.read_text().count(" left") == num_departures


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="this machine has RDMA")
def test_worker_that_needs_absent_rdma_says_why_it_does_not_start():
    refused = baton("decode", f"--port={free_port()}", "--set=transfer.protocol=rdma")
    assert refused.returncode == 1 and "RDMA" in refused.stderr


def test_long_handoff_that_fails_is_pulled_again(rig):
    body = rig.body(length=1500, max_tokens=8)
    expected, num_moves = (
        rig.answer(body),
        rig.metric("baton_failovers_total", reason="pull_failed"),
    )
    pulled_bytes = rig.metric("baton_worker_pulled_bytes_total")
    rig.sabotage("fail a read", *DECODERS)
    answer = rig.answer(body, "disaggregated")
    assert_undisturbed(answer, expected)
    assert rig.metric("baton_failovers_total", reason="pull_failed") == num_moves + 1
    assert rig.metric("baton_worker_pulled_bytes_total") > pulled_bytes
    rig.await_idle(5)


def test_lease_lasts_while_its_receiver_reads_slowly(rig):
    body = rig.body(length=200, max_tokens=8)
    expected, expired = rig.answer(body), rig.metric("baton_worker_expired_leases_total")
    rig.sabotage(f"dawdle {LEASE_SECONDS + 1}", *DECODERS)
    assert_undisturbed(rig.answer(body, "disaggregated"), expected)
    assert rig.metric("baton_worker_expired_leases_total") == expired

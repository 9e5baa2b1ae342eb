"""Workers whose port answers while their engine does not, or answers wrongly."""

import time

import pytest

from tests.faults.rig import STALL_SECONDS, assert_undisturbed
from tests.support.answers import complete
from tests.support.cluster import baton, wait_for

pytestmark = pytest.mark.engine


def state(rig, worker_id):
    return rig.view()[worker_id]["state"]


@pytest.mark.parametrize("order", ["freeze", "nan"])
def test_stream_leaves_a_broken_engine_with_no_wrong_token(rig, order):
    body = rig.body("seeded", max_tokens=30)
    expected, running = rig.answer(body), rig.begin_slowly(body)
    others = [worker["id"] for worker in rig.workers() if worker["id"] != running.decode]
    rig.sabotage(order, running.decode)
    rig.sabotage("", *others)
    assert_undisturbed(running.end(), expected)
    assert state(rig, running.decode) == "unhealthy"
    rig.mend()
    wait_for(lambda: state(rig, running.decode) == "ready", what="the worker's return")
    assert rig.view()[running.decode]["parked_bytes"] == 0


def test_worker_that_repeats_one_token_leaves_and_its_snapshots_are_distrusted(rig):
    prompt, salt, answer = rig.pooled_session()
    culprit = answer.headers["x-baton-decode"]
    rig.sabotage("one token", culprit)
    wait_for(lambda: state(rig, culprit) == "unhealthy", 30, "the canary to notice")
    assert "canary" in rig.view()[culprit]["detail"]
    assert len(rig.workers()) == 2
    assert complete(rig, prompt, salt=salt).cached == 0
    assert not any("failed to distrust" in log.read_text() for log in rig.folder.glob("*.log"))


def test_busy_worker_stays_in(rig):
    running = rig.begin_slowly(rig.body(max_tokens=30))
    rig.sabotage("busy", running.decode)
    deadline = time.monotonic() + STALL_SECONDS + 2
    while time.monotonic() < deadline:
        assert state(rig, running.decode) == "ready"
        time.sleep(0.2)
    rig.mend()
    assert running.end().longest_pause_seconds > STALL_SECONDS
    assert running.stream.finish == "length"


def test_purge_forgets_everything_and_canaries_leave_no_trace(rig):
    prompt, salt, _ = rig.pooled_session()
    assert baton("purge", "--url", rig.url).stdout == "Purged 3 workers\n"
    wait_for(lambda: not rig.total("parked_bytes", "used_bytes"))
    computed = rig.metric("baton_worker_computed_tokens_total")
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        assert not rig.total("parked_bytes", "running", "leased_bytes")
        time.sleep(0.05)
    assert rig.metric("baton_worker_computed_tokens_total") == computed
    assert complete(rig, prompt, salt=salt).cached == 0

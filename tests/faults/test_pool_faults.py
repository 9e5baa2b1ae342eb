"""The pool fails under live streams."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.rig import assert_undisturbed
from tests.support.answers import assert_same, complete, fresh_salt
from tests.support.cluster import HOST, component, wait_for

pytestmark = pytest.mark.engine

EMPTY_THE_POOL = f"""
import os, sys
from kv_transfer.pool.mooncake import connect
store = connect(sys.argv[1], "{HOST}", "tcp", "")
print("connected", flush=True)
input()
store.remove_all(True)
os._exit(0)
"""


def hits_the_pool(rig):
    try:
        prompt, salt, cold = rig.pooled_session(seconds=5)
    except AssertionError as error:
        assert "a write to the pool" in str(error)
        return False  # writes are best effort, and the worker may not have found the store yet
    rig.evict_parked()
    again = complete(rig, prompt, "local", salt)
    assert_same(again, cold)
    return again.cached == len(prompt) - 1


def test_entry_that_vanishes_after_its_lookup_is_computed_again(rig):
    body = rig.body(length=20, max_tokens=40)
    expected, (prompt, salt, cold) = rig.answer(body), rig.pooled_session()
    command, pipe = [sys.executable, "-c", EMPTY_THE_POOL, rig.store_address], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as vandal:
        assert "connected\n" in iter(vandal.stdout.readline, "")
        rig.evict_parked()
        rig.sabotage("crawl")
        streams = [rig.begin(body, "local") for _ in range(8)]
        wait_for(lambda: all(running.stream.tokens for running in streams))
        with ThreadPoolExecutor(1) as thread:
            rig.sabotage("crawl, and wait at the pool")
            asked = thread.submit(complete, rig, prompt, "local", salt)
            wait_for(lambda: "waiting" in rig.pending_orders(), what="a pull from the pool")
            vandal.communicate("\n")
            assert not all(running.stream.finish for running in streams)
            rig.mend()
    assert_same(asked.result(), cold)
    assert asked.result().cached == 0
    for running in streams:
        assert_undisturbed(running.end(), expected)


@pytest.mark.parametrize("victim", ["master", "member"])
def test_store_restarts_under_load_and_hits_resume(rig, tmp_path, victim):
    body = rig.body(max_tokens=4, cache_salt=fresh_salt())
    expected, flags = rig.answer(body), (f"--join={rig.store_address}", "--memory=256MiB")

    def load():
        streams = [rig.begin(body | salt) for salt in [{}, {"cache_salt": fresh_salt()}] * 2]
        return [running.end() for running in streams]

    def under_load(action):
        rig.evict_parked()
        with ThreadPoolExecutor(1) as thread:
            rounds = thread.submit(lambda: [stream for _ in range(3) for stream in load()])
            wait_for(lambda: rig.total("running") or rounds.done())
            action()
        for stream in rounds.result():
            assert_undisturbed(stream, expected)

    if victim == "master":
        under_load(lambda: rig.strike("store"))
        wait_for(lambda: hits_the_pool(rig), 60, "a hit in the pool")
        return
    with component(tmp_path, "member", "store", *flags) as member:
        wait_for(lambda: "lending" in member.log.read_text().lower(), what="the member to join")
        load()
        under_load(lambda: member.signal(signal.SIGKILL))
        wait_for(member.restart_if_due)
        wait_for(lambda: hits_the_pool(rig), 60, "a hit in the pool")

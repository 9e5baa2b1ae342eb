"""Each test runs in a fresh process: pytest's own has threads, and so must not fork."""

import os
import subprocess
import sys
import threading
import time

import psutil
import pytest

from cluster_api.fork_server import ForkServer, OverLimit
from tests.support.programs import REPOSITORY

pytestmark = pytest.mark.engine


def make_handler():
    def handle(job):
        if job == "spin":
            sum(range(1 << 60))  # holds the GIL
        elif job == "wait":
            time.sleep(600)
        elif job == "grow":
            bytes(8 << 30)
        elif job == "crash":
            os.abort()
        return int(job)

    return handle


def calls_fail_alone(forks):
    for job, error in [("x", "invalid literal"), ("grow", "memory"), ("crash", "needs more")]:
        with pytest.raises(ValueError, match=error):
            forks.call(job, bool).result()
    costly = forks.call("spin", bool)
    assert forks.call("7", bool).result() == 7 and not costly.done()
    with pytest.raises(OverLimit, match="2 s of CPU time"):
        costly.result()


def an_abandoned_call_ends(forks):
    (server,), has_left = psutil.Process().children(), threading.Event()
    call = forks.call("wait", has_left.is_set)
    while not server.children():
        time.sleep(0.01)
    has_left.set()
    with pytest.raises(ValueError, match="abandoned"):
        call.result()
    while server.children():
        time.sleep(0.01)


@pytest.mark.parametrize("check", [calls_fail_alone, an_abandoned_call_ends])
def test_in_a_process_without_threads(check):
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    subprocess.run(
        [sys.executable, __file__, check.__name__], check=True, timeout=120, env=environment
    )


if __name__ == "__main__":
    server = ForkServer(cpu_seconds=2)
    server.set_up(make_handler)
    globals()[sys.argv[1]](server)
    server.close()

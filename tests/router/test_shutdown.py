"""A real router process ends without leaving a task for the event loop to cancel."""

import signal
import subprocess
import sys
import threading

import grpc
import pytest

from baton.launch.ports import free_ports
from cluster_api.proto.router_pb2_grpc import RouterStub

pytestmark = pytest.mark.engine

PROGRAM = """
import asyncio, os, signal, sys, uvloop
from cluster_api.config.load import ConfigSource
from cluster_api.reload import ConfigReloader
from router.main import run_router

async def main():
    if sys.argv[2:]:
        asyncio.get_running_loop().call_later(0.05, os.kill, os.getpid(), signal.SIGINT)
    source = ConfigSource(overrides={"router.port": int(sys.argv[1])})
    await run_router(ConfigReloader(source, "router"))
    print(len(asyncio.all_tasks()) - 1, "tasks left")

uvloop.run(main())
"""


def start(port, *flags):
    command = [sys.executable, "-c", PROGRAM, str(port), *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def assert_ends_cleanly(router):
    log, _ = router.communicate(timeout=60)
    assert (router.returncode, "Traceback" in log) == (0, False), log
    assert "0 tasks left" in log.splitlines()


def test_open_streams_end_before_the_router_does():
    (port,), over = free_ports("127.0.0.1", 1), threading.Event()
    with start(port) as router, grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
        try:
            relay = RouterStub(channel).Relay
            calls = [relay(iter(over.wait, True), 60, wait_for_ready=True) for _ in range(8)]
            for call in calls:
                next(call)
            router.send_signal(signal.SIGTERM)
            assert_ends_cleanly(router)
        finally:
            over.set()
            router.kill()


def test_an_interrupt_while_it_waits_for_workers_is_a_clean_stop():
    with start(*free_ports("127.0.0.1", 1), "interrupt") as router:
        try:
            assert_ends_cleanly(router)
        finally:
            router.kill()

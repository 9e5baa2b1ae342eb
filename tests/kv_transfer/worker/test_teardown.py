"""Destroying a real engine whose handshake thread waits for a silent peer, as over RDMA it may."""

import socket
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import psutil
import pytest

from cluster_api.errors import UserError
from kv_transfer.mooncake.native import import_mooncake
from kv_transfer.mooncake.teardown import EngineTeardown
from tests.support.cluster import HOST, wait_for

pytestmark = pytest.mark.engine


def states_of(port):
    return {each.status for each in psutil.Process().net_connections() if each.laddr.port == port}


def test_other_threads_run_while_an_engine_waits_to_end(monkeypatch):
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    binding = import_mooncake("engine").TransferEngine()
    assert binding.initialize(HOST, "P2PHANDSHAKE", "tcp", "") == 0
    port, teardown = binding.get_rpc_port(), EngineTeardown(binding)
    with ThreadPoolExecutor(1) as threads, socket.create_connection((HOST, port)) as silent:
        wait_for(lambda: psutil.CONN_ESTABLISHED in states_of(port), what="the accept")
        del binding
        ending = threads.submit(teardown.run)
        # Mooncake waits 5 s for that peer. Had it kept the GIL, this would wake only afterwards.
        wait([ending], timeout=0.3)
        assert psutil.CONN_LISTEN in states_of(port) and not ending.done()
        silent.close()
        ending.result(30)
    assert psutil.CONN_LISTEN not in states_of(port)


def test_a_build_that_hides_its_engine_is_refused():
    with pytest.raises(UserError, match="cannot close an RDMA lane"):
        EngineTeardown(SimpleNamespace())

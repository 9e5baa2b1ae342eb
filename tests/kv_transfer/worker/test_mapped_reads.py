"""The same-host transport's turns, on an engine that stands in for one that needs a GPU."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from cluster_api.config.transfer import TransferConfig
from kv_transfer.mooncake import transport
from kv_transfer.mooncake.native import import_mooncake
from kv_transfer.mooncake.transport import MooncakeTransport, TransferError


class Engine:
    def __init__(self):
        self.probed, self.thaw = threading.Event(), threading.Event()
        self.reading, self.overlaps = [], []

    def initialize(self, *_):
        return 0

    def get_rpc_port(self):
        return 1

    def send_probe(self, endpoint):
        if endpoint != "frozen":
            return 0
        self.probed.set()
        self.thaw.wait(30)
        return -1

    def batch_transfer_sync_read(self, endpoint, *_):
        self.reading.append(endpoint)
        time.sleep(0.005)
        self.overlaps.append(len(self.reading))
        self.reading.pop()
        return 0


@pytest.fixture
def engine(monkeypatch):
    engine = Engine()
    module = SimpleNamespace(TransferEngine=lambda: engine)
    monkeypatch.setattr(transport, "import_mooncake", lambda _: module)
    monkeypatch.setattr(transport, "confine_listeners", lambda _: None)
    monkeypatch.setattr(transport.os, "environ", dict(transport.os.environ))
    return engine


def read(endpoint):
    lane = MooncakeTransport(TransferConfig(protocol="nvlink_intra"), "127.0.0.1")
    lane.read(endpoint, 0, [(0, 16)])


def test_lanes_take_turns(engine):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(read, ["peer"] * 4))
    assert engine.overlaps == [1] * 4


def test_a_frozen_peer_holds_no_turn(engine):
    with ThreadPoolExecutor() as threads:
        frozen = threads.submit(read, "frozen")
        assert engine.probed.wait(30)
        read("peer")
        assert not frozen.done()
        engine.thaw.set()
    assert isinstance(frozen.exception(), TransferError)


@pytest.mark.engine
def test_mooncake_can_probe_a_peer():
    peer = MooncakeTransport(TransferConfig(), "127.0.0.1")
    engine = import_mooncake("engine").TransferEngine()
    assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    assert engine.send_probe(peer.endpoint) == 0
    peer.close()
    assert engine.send_probe(peer.endpoint) != 0

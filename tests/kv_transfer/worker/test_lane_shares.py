"""How lanes are shared out, on a transport whose peers answer when the test says so."""

import threading
from collections import Counter

import pytest
import torch

from cluster_api.config.transfer import TransferConfig
from cluster_api.errors import UserError
from kv_transfer.mooncake.transport import TransferError
from kv_transfer.worker import lane, read_pool
from kv_transfer.worker.readiness import check_own_read
from kv_transfer.worker.reads import Read
from tests.support.cluster import wait_for

WINDOW, CPU = 1 << 16, torch.device("cpu")
POOLS = []


class Fabric:
    def __init__(self):
        self.thaw, self.reads, self.vanished = threading.Event(), [], set()
        self.num_opened = self.num_closed = 0
        self.can_register = True


class Transport:
    def __init__(self, fabric):
        self.fabric, self.mapped = fabric, set()
        fabric.num_opened += 1

    def register(self, address, num_bytes):
        if not self.fabric.can_register:
            raise UserError("no memory")

    def read(self, endpoint, target, pieces):
        self.fabric.reads.append(endpoint)
        self.mapped.add(endpoint)
        if endpoint.startswith("frozen"):
            self.fabric.thaw.wait()
        if endpoint.startswith("dead"):
            raise TransferError("refused")

    def holds_dead_memory(self):
        return bool(self.mapped & self.fabric.vanished)

    def close(self):
        self.fabric.num_closed += 1


@pytest.fixture
def fabric(monkeypatch):
    fabric = Fabric()
    monkeypatch.setattr(lane, "MooncakeTransport", lambda *_: Transport(fabric))
    monkeypatch.setattr(read_pool, "_REBUILD_SECONDS", 0.3)
    yield fabric
    fabric.thaw.set()
    while POOLS:  # or their new lanes would be counted in the next test
        wait_for(
            lambda: (
                [each.state.name for each in POOLS[-1]._lanes]
                == ["IDLE"] * POOLS[-1]._num_in_service
            )
        )
        POOLS.pop()


def open_lanes(**settings):
    config = TransferConfig(**{"lanes": 4, "quarantine_bytes": 8 * WINDOW} | settings)
    POOLS.append(read_pool.StagedReadPool(config, "host", CPU, WINDOW))
    return POOLS[-1]


def read(lanes, endpoint, peer=""):
    return lanes.submit(Read.of_range(endpoint, 0, 8), lambda staged: None, peer)


def test_a_frozen_worker_holds_one_share_however_many_ranks_it_has(fabric):
    lanes = open_lanes(timeout_seconds=60)
    doomed = [read(lanes, f"frozen:{rank}", "worker") for rank in range(8) for _ in range(4)]
    for future in [read(lanes, "healthy") for _ in range(50)]:
        future.result(10)
    wait_for(lambda: len(fabric.reads) == 54)
    assert not any(future.done() for future in doomed)


@pytest.mark.parametrize(("num_windows", "share"), [(8, 4), (4, 2), (0, 1)])
def test_a_frozen_peer_fills_half_the_quarantine_and_is_then_refused(fabric, num_windows, share):
    lanes = open_lanes(timeout_seconds=0.2, quarantine_bytes=max(1, num_windows * WINDOW))
    for _ in range(3):
        for future in [read(lanes, "frozen") for _ in range(10)]:
            assert isinstance(future.exception(10), TransferError)
        read(lanes, "healthy").result(10)
    assert Counter(fabric.reads)["frozen"] == lanes.quarantined_bytes / WINDOW == share
    fabric.thaw.set()
    wait_for(lambda: lanes.quarantined_bytes == 0)
    read(lanes, "frozen").result(10)


def test_memory_is_bounded_and_every_read_ends_however_many_peers_freeze(fabric):
    lanes = open_lanes(timeout_seconds=0.05, lanes=2, quarantine_bytes=4 * WINDOW)
    for future in [read(lanes, f"frozen:{peer}") for peer in range(12) for _ in range(3)]:
        assert isinstance(future.exception(10), TransferError)
    assert fabric.num_opened == 2 + 1 + 4


def test_lanes_are_built_before_the_pool_is(fabric):
    open_lanes()
    assert fabric.num_opened == 5
    fabric.can_register = False
    with pytest.raises(UserError, match="a read lane could not start: no memory"):
        open_lanes()


def test_lanes_that_cannot_be_rebuilt_fail_reads_until_they_can(fabric):
    lanes, fabric.can_register = open_lanes(lanes=1), False
    for _ in range(2):
        assert "refused" in str(read(lanes, "dead").exception(10))
    assert "no lane could start: no memory" in str(read(lanes, "healthy").exception(10))
    fabric.can_register = True
    wait_for(lambda: read(lanes, "healthy").exception(10) is None)


def test_an_idle_lane_that_maps_a_dead_peers_memory_is_renewed(fabric):
    lanes = open_lanes(protocol="nvlink_intra")
    read(lanes, "peer").result(10)
    fabric.vanished.add("peer")
    wait_for(lambda: (fabric.num_closed, fabric.num_opened) == (1, 6))
    assert lanes.quarantined_bytes == 0
    read(lanes, "healthy").result(10)


def test_the_same_host_transport_never_reads_from_itself(fabric):
    check_own_read(TransferConfig(protocol="nvlink_intra"), None, open_lanes(), CPU)
    assert not fabric.reads

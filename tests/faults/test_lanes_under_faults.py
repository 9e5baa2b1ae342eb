"""Lanes reading from a real Mooncake peer in another process."""

import signal
from concurrent.futures import wait

import psutil
import pytest

from cluster_api.config.transfer import TransferConfig
from kv_transfer.mooncake.transport import TransferError
from tests.support.cluster import HOST, freeze, wait_for
from tests.support.peers import WINDOW, peer_starter

pytestmark = pytest.mark.engine


@pytest.fixture
def start_peer():
    with peer_starter(512) as start:
        yield start


def open_lanes(**settings):
    import torch

    from kv_transfer.worker.read_pool import StagedReadPool

    return StagedReadPool(TransferConfig(**settings), HOST, torch.device("cpu"), WINDOW)


def fetch(lanes, peer):
    """The staging memory itself."""
    staged = []
    lanes.submit(peer.read, staged.append).result(30)
    return staged[0]


def test_woken_peer_writes_only_into_quarantine(start_peer, monkeypatch):
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "60")
    lanes, sleeper, other = open_lanes(lanes=1, timeout_seconds=2), start_peer(1), start_peer(2)
    abandoned = fetch(lanes, sleeper)
    abandoned.numpy().fill(0)
    freeze(sleeper.pid)
    with pytest.raises(TransferError):
        fetch(lanes, sleeper)
    assert lanes.quarantined_bytes == WINDOW and not abandoned.any()
    fresh = fetch(lanes, other)
    sleeper.send_signal(signal.SIGCONT)
    wait_for(lambda: (abandoned == 1).all(), what="the late write")
    assert (fresh == 2).all()
    wait_for(lambda: lanes.quarantined_bytes == 0, what="the end of the quarantine")


def test_peer_that_wakes_after_the_quarantine_writes_nothing(start_peer, monkeypatch):
    monkeypatch.setenv("MC_TRANSFER_TIMEOUT", "3")
    lanes, sleeper = open_lanes(lanes=1, timeout_seconds=2), start_peer(1)
    abandoned = fetch(lanes, sleeper)
    abandoned.numpy().fill(0)
    freeze(sleeper.pid)
    with pytest.raises(TransferError):
        fetch(lanes, sleeper)
    wait_for(lambda: lanes.quarantined_bytes == 0, what="the end of the quarantine")
    sleeper.send_signal(signal.SIGCONT)
    assert all((fetch(lanes, sleeper) == 1).all() for _ in range(20))
    assert not abandoned.any()


def test_lanes_that_a_dead_peer_ended_leave_no_thread_or_descriptor(start_peer):
    lanes, dead, live = open_lanes(lanes=1), start_peer(1), start_peer(2)
    dead.kill()
    dead.wait()
    counts = []
    for _ in range(4):
        with pytest.raises(TransferError):
            fetch(lanes, dead)
        assert (fetch(lanes, live) == 2).all()
        wait_for(lambda: lanes.quarantined_bytes == 0, what="the end of the quarantine")
        counts.append(psutil.Process().num_fds() + psutil.Process().num_threads())
    assert counts[-1] <= counts[0] + 2


def test_descriptors_level_off_over_50_000_transfers(start_peer):
    lanes, peer, counts = open_lanes(timeout_seconds=60), start_peer(1), []
    for _ in range(10):
        done, _ = wait([lanes.submit(peer.read, lambda staged: None) for _ in range(5000)])
        assert not any(future.exception() for future in done)
        counts.append(psutil.Process().num_fds() + psutil.Process(peer.pid).num_fds())
    assert max(counts[5:]) <= max(counts[:2]) + 8

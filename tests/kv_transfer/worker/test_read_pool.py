"""Lanes on real Mooncake, against a peer in another process."""

import signal

import pytest

from cluster_api.config.transfer import TransferConfig
from kv_transfer.mooncake.transport import ReadWaitEstimator, TransferError
from tests.support.cluster import HOST, freeze, wait_for
from tests.support.peers import WINDOW, peer_starter

CONFIG = TransferConfig(timeout_seconds=2, lanes=2, quarantine_bytes=4 * WINDOW)


@pytest.fixture
def start_peer():
    with peer_starter(WINDOW) as start:
        yield start


@pytest.fixture
def lanes():
    import torch

    from kv_transfer.worker.read_pool import StagedReadPool

    return StagedReadPool(CONFIG, HOST, torch.device("cpu"), WINDOW)


def values_in(lanes, peer):
    seen = []
    lanes.submit(peer.read, lambda staged: seen.extend(staged.unique().tolist())).result(30)
    return seen


@pytest.mark.engine
@pytest.mark.parametrize("is_known", [False, True])
def test_a_frozen_peer_fails_only_its_own_reads(lanes, start_peer, is_known):
    frozen, healthy = start_peer(1), start_peer(2)
    for _ in range(4 * is_known):
        assert values_in(lanes, frozen) == [1]
    freeze(frozen.pid)
    with pytest.raises(TransferError):
        values_in(lanes, frozen)
    assert lanes.quarantined_bytes > 0
    assert values_in(lanes, healthy) == [2]

    frozen.send_signal(signal.SIGCONT)
    assert all(values_in(lanes, healthy) == [2] for _ in range(20))
    wait_for(lambda: lanes.quarantined_bytes == 0, what="the stuck lane to be renewed")


@pytest.mark.engine
def test_reads_from_a_dead_peer_keep_the_quarantine_within_its_cap(lanes, start_peer):
    dead, healthy = start_peer(1), start_peer(2)
    assert values_in(lanes, dead) == [1]
    dead.kill()
    dead.wait()
    for _ in range(8):
        with pytest.raises(TransferError):
            values_in(lanes, dead)
        assert lanes.quarantined_bytes <= CONFIG.quarantine_bytes + CONFIG.lanes * WINDOW
    assert values_in(lanes, healthy) == [2]


@pytest.mark.engine
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_read_fails_while_no_lane_can_start_and_works_once_one_can(start_peer, monkeypatch):
    import torch

    from kv_transfer.worker import read_pool

    peer = start_peer(1)
    with monkeypatch.context() as patch:
        patch.setattr(read_pool, "MooncakeTransport", None)
        lanes = read_pool.StagedReadPool(CONFIG, HOST, torch.device("cpu"), WINDOW)
        with pytest.raises(TransferError, match="no lane could start"):
            values_in(lanes, peer)
    wait_for(lambda: all(lane.is_ready for lane in lanes._lanes) and lanes._lanes)
    assert values_in(lanes, peer) == [1]


@pytest.mark.parametrize("read_seconds", [0.0002, 0.008])
def test_naps_settle_just_short_of_a_read(read_seconds):
    naps = ReadWaitEstimator()
    for _ in range(40):
        slept = naps.seconds_for(8 << 20)
        naps.learn(8 << 20, slept, max(0, read_seconds - slept))
    assert 0.7 * read_seconds < naps.seconds_for(8 << 20) < read_seconds

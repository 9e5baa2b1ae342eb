"""Lanes on real Mooncake, against a peer in another process."""

import signal

import pytest

from cluster_api.config.transfer import TransferConfig
from cluster_api.errors import UserError
from kv_transfer.mooncake.transport import MooncakeTransport, ReadWaitEstimator, TransferError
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
    doomed = [lanes.submit(frozen.read, print) for _ in range(16)]
    assert all(values_in(lanes, healthy) == [2] for _ in range(5))
    assert not any(read.done() for read in doomed), "the healthy peer waited for the frozen one"
    assert all(isinstance(read.exception(30), TransferError) for read in doomed)
    assert 0 < lanes.quarantined_bytes <= CONFIG.quarantine_bytes / 2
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
    for _ in range(4):
        with pytest.raises(TransferError):
            values_in(lanes, dead)
        assert lanes.quarantined_bytes <= CONFIG.quarantine_bytes / 2
        assert values_in(lanes, healthy) == [2]


@pytest.mark.engine
@pytest.mark.parametrize("fault", ["none", "changed bytes", "failed read"])
def test_a_rank_is_ready_only_after_a_checked_read_of_its_own(lanes, monkeypatch, fault):
    import torch

    from kv_transfer.worker.readiness import check_own_read

    server = MooncakeTransport(CONFIG, HOST)
    if fault == "none":
        check_own_read(CONFIG, server, lanes, torch.device("cpu"))
        assert lanes.quarantined_bytes == 0
        return
    owner, method = (
        (MooncakeTransport, "read") if fault == "changed bytes" else (server, "register")
    )
    monkeypatch.setattr(owner, method, lambda *arguments: None)
    with pytest.raises(UserError, match="a test read over tcp failed"):
        check_own_read(CONFIG, server, lanes, torch.device("cpu"))


@pytest.mark.parametrize("read_seconds", [0.0002, 0.008])
def test_naps_settle_just_short_of_a_read(read_seconds):
    naps = ReadWaitEstimator()
    for _ in range(40):
        slept = naps.seconds_for(8 << 20)
        naps.learn(8 << 20, slept, max(0, read_seconds - slept))
    assert 0.7 * read_seconds < naps.seconds_for(8 << 20) < read_seconds

"""Pulls and the pool over real queue pairs: the kernel's soft-RoCE, in an emulated machine."""

import json
import re
from pathlib import Path

import pytest

from tests.rdma.machine import run_in_machine

pytestmark = [pytest.mark.engine, pytest.mark.timeout(620)]

MAX_PACKET_BYTES = 4096
DRAIN_SECONDS = 10  # how long a closing engine waits for a dead peer's reads


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    script = Path(__file__).with_name("guest.py")
    console = run_in_machine(tmp_path_factory.mktemp("machine"), script, 600)
    values = dict(map(json.loads, re.findall(r"SEEN (\[.*\]) at \d+ s", console)))
    return lambda name: values[name] if name in values else pytest.fail(console[-6000:])


def test_a_rank_checks_a_read_of_its_own_over_rdma(seen):
    error, num_packets = seen("own read")
    assert not error and num_packets >= (1 << 16) / MAX_PACKET_BYTES


def test_pulls_bring_the_right_bytes_over_rdma(seen):
    outcomes, num_packets = seen("pulls")
    assert outcomes == ["right", "right"] and num_packets >= (1 << 20) / MAX_PACKET_BYTES


def test_the_pool_keeps_the_right_bytes_over_rdma(seen):
    *outcomes, num_packets = seen("pool")
    assert outcomes == ["done", "done", True] and num_packets >= (1 << 20) / MAX_PACKET_BYTES


@pytest.mark.parametrize(
    ("case", "words"),
    [("wrong name", "names mlx5_9, but this machine's"), ("port down", "port 1 of rxe1 is DOWN")],
)
def test_a_device_that_cannot_work_is_refused_by_workers_and_the_pool(seen, case, words):
    assert [words in error for error in seen(case)] == [True, True]


def test_a_killed_peer_costs_a_healthy_one_nothing(seen):
    pulls = seen("killed peer")
    assert not {"right", "wrong"} & set(pulls["dead"])
    assert not pulls["waited for the dead"]
    assert pulls["healthy"] == ["right"]
    assert 0 < pulls["quarantine share"] <= 0.5


def test_other_threads_run_while_a_killed_peers_lanes_close(seen):
    pulls = seen("killed peer")
    assert pulls["closing seconds"] > DRAIN_SECONDS / 2, "Mooncake had nothing to wait for"
    assert pulls["longest pause"] < DRAIN_SECONDS / 2


def test_a_killed_peers_lanes_leave_no_thread_or_descriptor(seen):
    assert seen("killed peer")["left behind"] <= 2


def test_the_doctor_reads_a_real_kernels_devices(seen):
    assert seen("doctor rxe0") == {"rdma": "", "link": "", "gids": "", "memlock": ""}
    assert "is DOWN" in seen("doctor rxe1")["link"]

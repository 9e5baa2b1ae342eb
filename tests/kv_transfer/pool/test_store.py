"""`baton store` and a worker's client, through deaths and restarts. No engine is involved."""

import os
import signal
import socket
from contextlib import suppress
from itertools import count

import psutil
import pytest

from cluster_api.config import load_config
from kv_transfer.pool import directory_link
from kv_transfer.pool.client import PoolError, StoreClient
from kv_transfer.pool.objects import StoreOutcome
from tests.support.cluster import HOST, baton, freeze, wait_for
from tests.support.pool_rank import pool_rank
from tests.support.store import free_store_address, names_in, running_store

pytestmark = pytest.mark.engine

SIZE = 1 << 20


@pytest.fixture
def address():
    return free_store_address()


@pytest.fixture
def client(address):
    config = load_config(None, {"pool.address": address, "pool.timeout_seconds": 2}, {})
    client = StoreClient(config, 2 * SIZE)
    yield client
    client.close()


def put(client, name):
    client.buffer[:SIZE] = name.encode().ljust(SIZE, b".")
    with suppress(PoolError):
        return client.call("put", [name], 0, SIZE, "test") == StoreOutcome.DONE


def is_sound(client, name):
    client.buffer[:SIZE] = bytes(SIZE)
    with suppress(PoolError):
        is_done = client.call("get", [name], 0, SIZE) == StoreOutcome.DONE
        return is_done and client.buffer[:SIZE] == name.encode().ljust(SIZE, b".")


def round_trip(client):
    name = os.urandom(8).hex()
    return put(client, name) and is_sound(client, name) and name


def test_a_client_finds_a_late_store_and_outlasts_its_master_and_its_member(
    tmp_path, address, client
):
    with pytest.raises(PoolError, match="unavailable"):
        client.call("exist", ["anything"])
    joining = f"--join={address}", "--memory=32MiB"
    with (
        running_store(tmp_path, address, "--memory=0") as master,
        running_store(tmp_path, address, *joining, name="member") as member,
    ):
        wait_for(lambda: round_trip(client), 60, "the first hit")
        (native,) = psutil.Process(master.process.pid).children()
        native.kill()
        wait_for(lambda: master.has_exited, what="the store to end with its master")
        assert "mooncake_master exited" in master.explain_exit()
        master.start()
        name = wait_for(lambda: round_trip(client), 60, "a hit after the master's restart")
        member.signal(signal.SIGKILL)
        member.process.wait()
        assert not is_sound(client, name)
        member.start()
        wait_for(lambda: round_trip(client), 60, "a hit after the member's restart")
        wait_for(lambda: name not in names_in(address), 60, "the lost object to be unlisted")


def test_a_store_answers_on_loopback_alone_and_leaves_no_process(tmp_path, address):
    with running_store(tmp_path, address, "--memory=32MiB") as store:
        (master,) = psutil.Process(store.process.pid).children()
        listeners = [each for each in master.net_connections() if each.status == "LISTEN"]
        assert [each.laddr.ip for each in listeners] == [HOST, HOST]
        os.kill(store.process.pid, signal.SIGKILL)
        wait_for(lambda: not master.is_running() or master.status() == psutil.STATUS_ZOMBIE)


def test_offloaded_objects_outlast_the_stores_memory(tmp_path, address, client):
    flags = (
        "--memory=32MiB",
        f"--set=pool.ssd_path={tmp_path / 'ssd'}",
        "--set=pool.timeout_seconds=1",
    )
    with running_store(tmp_path, address, *flags):
        names = [f"object-{index}" for index in range(48)]
        for name in names:
            wait_for(lambda name=name: put(client, name), 60, "room in the store")
        assert all(wait_for(lambda name=name: is_sound(client, name), 10, name) for name in names)


def test_a_worker_that_met_a_slow_directory_returns_to_it(tmp_path, address, monkeypatch):
    def own_directories():
        commands = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
        return [c for c in commands if {"kv_transfer.pool.directory_server", address} <= set(c)]

    monkeypatch.setattr(directory_link, "_CONNECT_SECONDS", 0.5)
    monkeypatch.setattr(directory_link, "_LOOK_AGAIN_SECONDS", 0)
    with running_store(tmp_path, address, "--memory=32MiB") as store:
        freeze(store.process.pid)
        with pool_rank(address) as rank:
            try:
                wait_for(lambda: rank.listed() == [] and own_directories(), what="its own")
            finally:
                store.signal(signal.SIGCONT)
            lengths = count(100)
            wait_for(lambda: rank.write(next(lengths)) or not own_directories(), what="its return")
            wait_for(lambda: rank.listed() and rank.listed()[0] == 100)


def test_a_port_in_use_or_a_bad_address_gets_one_line(address):
    port = int(address.split(":")[1])
    with socket.create_server((HOST, port + 1)):
        taken = baton("store", "--port", port)
    for run, said in ((taken, f"port {port + 1}"), (baton("store", "--join", "x"), "HOST:PORT")):
        assert run.returncode == 1
        assert said in run.stderr
        assert len(run.stderr.splitlines()) == 1

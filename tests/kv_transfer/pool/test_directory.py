"""The real directory and workers' links to it, before a master that is a set of names."""

import asyncio
import socket
import threading
from collections import Counter

import pytest

from cluster_api.config.pool import PoolConfig
from kv_transfer.pool import directory_server
from kv_transfer.pool.directory import PoolDirectory
from kv_transfer.pool.directory_link import DirectoryLink
from kv_transfer.pool.directory_protocol import Bulletin
from kv_transfer.pool.master import MasterCounts
from tests.kv_transfer.pool.test_names import NAMES, entry
from tests.support.cluster import HOST, wait_for

(FIRST, FIRST_NAMES), (SECOND, SECOND_NAMES) = entry(10), entry(20)


class Master:
    def __init__(self):
        self.names, self.num_evictions, self.members = set(FIRST_NAMES), 0, frozenset()
        self.failing, self.calls = set(), Counter()

    def answer(self, call, value):
        self.calls[call] += 1
        if call in self.failing:
            raise TimeoutError
        return value

    def count(self):
        counts = MasterCounts(str(len(self.names)), (str(self.num_evictions),), self.members)
        return self.answer("count", counts)

    def list_names(self):
        return self.answer("list", list(self.names))

    def holds(self, names):
        return self.answer("holds", [name in self.names for name in names])


@pytest.fixture
def master():
    return Master()


@pytest.fixture
def join(master, monkeypatch):
    """Makes a worker's directory. Only the first listing fits the budget, as in a large pool."""
    monkeypatch.setattr(directory_server, "MAX_LISTING_SHARE", 1e-12)
    listener, is_over = socket.create_server((HOST, 0)), threading.Event()
    port = listener.getsockname()[1]
    config = PoolConfig(address=f"{HOST}:{port}", directory_port=port, list_seconds=0.02)

    async def serve():
        serving = asyncio.create_task(directory_server.DirectoryServer(master).serve(listener))
        await asyncio.to_thread(is_over.wait)
        serving.cancel()

    thread = threading.Thread(target=asyncio.run, args=[serve()])
    thread.start()
    links = []
    yield lambda: links.append(DirectoryLink(config, NAMES)) or PoolDirectory(links[-1])
    for link in links:
        link.close()
    is_over.set()
    thread.join()


def expect(worker, *entries, is_up=True):
    def has_heard():
        worker.take_changes()
        return set(worker.entries.values()) == set(entries) and worker.is_up == is_up

    wait_for(has_heard, 10)


def test_one_listing_serves_every_worker_and_changes_keep_them_up(master, join):
    workers = [join() for _ in range(3)]
    for worker in workers:
        expect(worker, FIRST)
    turn = SECOND._replace(history=FIRST.end, is_answer=True)
    workers[0].change({SECOND.end.key: turn, FIRST.end.key: None})
    for worker in (*workers, join()):
        expect(worker, turn)
    assert master.calls["list"] == 1


def test_an_eviction_is_found_without_a_listing(master, join):
    master.names.update(SECOND_NAMES)
    expect(worker := join(), FIRST, SECOND)
    master.names.remove(NAMES.of("s0of2", FIRST.end))
    master.num_evictions += 1
    expect(worker, SECOND)
    assert master.calls["list"] == 1


def test_a_failed_listing_or_a_silent_master_loses_nothing(master, join):
    expect(worker := join(), FIRST)
    master.failing, master.members = {"list"}, frozenset("another")
    wait_for(lambda: master.calls["list"] > 3)
    expect(worker, FIRST)
    master.failing = {"count"}
    expect(worker, FIRST, is_up=False)
    master.failing, master.names = set(), set(SECOND_NAMES)
    expect(worker, SECOND)


class Channel:
    def __init__(self):
        self.inbox, self.num_sent = [], 0

    def send(self, update):
        self.num_sent += 1
        return self.num_sent

    def receive(self):
        heard, self.inbox = self.inbox, []
        return heard


def test_an_older_bulletin_does_not_undo_what_the_worker_saw_and_only_some_reach_routers():
    worker = PoolDirectory(channel := Channel())

    def changes_after(update, **bulletin):
        channel.inbox.append((Bulletin(True, **bulletin), update))
        gone, came = worker.take_changes()
        return gone, [info.key for info in came]

    first, second = FIRST.end.key, SECOND.end.key
    worker.change({first: FIRST, second: None})
    assert changes_after({second: SECOND}, is_whole=True) == ([second], [first])
    assert changes_after({second: SECOND}, is_whole=True, num_heard=1) == ([first], [second])
    assert changes_after({second: None}, is_for_routers=False, num_heard=1) == ([], [])
    assert not worker.entries

"""Shares of new sessions, over workers that keep the record as real ones do."""

from collections import Counter

import pytest

from cluster_api.proto.activity_pb2 import RequestRecord
from cluster_api.proto.rollout_pb2 import RolloutRecord, SetRolloutRequest, Shares
from cluster_api.rollout import merge_records
from router.rollout.keeper import RolloutKeeper
from router.rollout.stats import VersionStats
from tests.support.routing import Desk, text


class Site:
    """A worker's name ends in its version."""

    def __init__(self, *names):
        self.records, self.routers, self.now = {}, [], 0.0
        self.desk = self.start_router()
        for name in names:
            self.start_worker(name)

    def start_router(self):
        desk = Desk()
        desk.keeper = RolloutKeeper(desk.fleet, desk.dispatcher.cluster.rollout)
        self.routers.append(desk)
        for name in reversed(self.records):
            self._connect(desk, name)
        self.deliver()
        return desk

    def start_worker(self, name):
        self.now += 1
        self.records[name] = RolloutRecord(first_seen_at={name.split("-")[-1]: self.now})
        for desk in self.routers:
            self._connect(desk, name)
        self.deliver()

    def stop_worker(self, name):
        del self.records[name]
        for desk in self.routers:
            desk.fleet.leave(desk.fleet.workers[name])

    def _connect(self, desk, name):
        desk.join(name, traits={"weights": name.split("-")[-1]})
        desk.report(name, rollout=self.records[name])

    def deliver(self):
        queues = [(name, desk.commands[name]) for desk in self.routers for name in self.records]
        while due := [(name, queue.pop(0)) for name, queue in queues if queue]:
            for name, command in due:
                merged = merge_records(self.records[name], command.rollout)
                if merged != self.records[name]:
                    self.records[name] = merged
                    for desk in self.routers:
                        desk.report(name, rollout=merged)

    def set(self, by_workers=False, moves=False, **percents):
        shares = Shares(percents=percents, by_workers=by_workers, moves_sessions=moves)
        self.desk.keeper.change(SetRolloutRequest(shares=shares))
        self.deliver()

    def roll_back(self, moves=False):
        self.desk.keeper.change(SetRolloutRequest(rollback=True, moves_sessions=moves))
        self.deliver()

    def turn(self, tokens, desk=None, parks=False, **fields):
        """The version that answers it."""
        desk = desk or self.desk
        call = desk.ask(tokens, **fields)
        call.request.output_token_ids.append(1)
        desk.finish(call)
        for each in self.routers if parks else ():
            each.park(call.plan.decode, tokens[:-1])
        assert (call.plan.prefill or call.plan.decode).endswith(call.ticket.weights)
        return call.ticket.weights

    def new_sessions(self, count=20):
        self.now += 1
        names = (f"{self.now}-{number}" for number in range(count))
        return Counter(self.turn(text(9, name), request_id=name) for name in names)


@pytest.fixture
def site():
    return Site("p-v1", "d-v1", "p-v2", "d-v2")


def test_new_weights_get_nothing_until_the_old_ones_leave():
    site = Site("d-z", "d0-a", "d1-a")
    assert site.new_sessions() == {"z": 20}
    site.stop_worker("d-z")
    assert site.new_sessions() == {"a": 20}


def test_a_version_stays_the_older_when_its_workers_restart(site):
    site.start_worker("d1-v1")
    site.stop_worker("d-v1")
    site.stop_worker("p-v1")
    assert site.start_router().keeper.percents() == {"v1": 100, "v2": 0}


def test_new_sessions_follow_the_shares(site):
    site.set(v2=10)
    assert 10 <= site.new_sessions(200)["v2"] <= 30
    site.set(v2=100)
    assert site.new_sessions() == {"v2": 20}
    site.start_worker("d-v3")
    assert site.new_sessions() == {"v2": 20}


def test_raising_a_share_sends_no_id_back_to_the_old_version(site):
    def taken(percent):
        site.set(v2=percent)
        desk = site.start_router()
        return {n for n in range(60) if site.turn(text(9, n), desk, session_id=str(n)) == "v2"}

    assert set() < taken(20) < taken(60)


@pytest.mark.parametrize("known_by", ["prefix", "id", "snapshot"])
def test_a_session_stays_with_its_version_while_that_serves(site, known_by):
    """A client that compacts its history keeps only its id. A new router sees only snapshots."""
    fields = {"session_id": "s"} if known_by == "id" else {}
    assert site.turn(text(300), **fields) == "v1"
    site.set(v2=100)
    desk = site.desk
    if known_by == "snapshot":
        desk = site.start_router()
        desk.park("d-v1", text(299))
    later = text(200, 1) if known_by == "id" else text(400)
    assert site.turn(later, desk, **fields) == "v1"
    site.stop_worker("d-v1")
    assert site.turn(later + text(50, 2), desk, **fields) == "v2"


@pytest.mark.parametrize(("parked", "version"), [([299, 399], "v1"), ([399], "v2")])
def test_a_turn_sent_again_to_a_new_router_is_known_by_the_turn_before(site, parked, version):
    site.set(v2=100)
    desk = site.start_router()
    for length in parked:
        desk.park("d-v1", text(length))
    assert site.turn(text(400), desk) == version


def test_neither_a_shared_system_prompt_nor_another_tenants_id_holds_a_new_session_back(site):
    system = text(500)
    site.turn(system + text(50, 1), checkpoints=[500, 540], session_id="s", tenant="a")
    site.desk.park("d-v1", system)
    site.set(v2=100)
    assert site.turn(system + text(50, 2), checkpoints=[500, 540], session_id="s") == "v2"


def test_rolling_back_moves_live_sessions_only_if_asked(site):
    site.set(v2=10)
    site.set(v2=100)
    assert site.turn(text(300), parks=True) == "v2"
    site.roll_back()
    assert site.new_sessions() == {"v1": 20}
    running = site.desk.ask(text(400))
    assert running.plan.decode == "d-v2"
    site.roll_back(moves=True)
    site.desk.dispatcher.submit(running.ticket)
    assert running.plan.decode == "d-v2", "an answer never changes its weights for a share"
    site.desk.finish(running)
    assert site.turn(text(500)) == "v1"


def test_a_second_rollout_goes_back_to_where_it_began(site):
    site.set(v2=100)
    site.start_worker("d-v3")
    site.set(v3=10)
    assert site.desk.keeper.percents() == {"v1": 0, "v2": 90, "v3": 10}
    site.roll_back()
    assert site.desk.keeper.percents() == {"v1": 0, "v2": 100, "v3": 0}


def test_shares_can_follow_the_workers_through_one_upgrade_after_another():
    site = Site("d0-v1", "d1-v1", "d2-v1")
    site.set(by_workers=True)
    site.start_worker("d0-v2")
    assert site.desk.keeper.percents() == {"v1": 75, "v2": 25}
    for name in ("d0-v1", "d1-v1", "d2-v1"):
        site.stop_worker(name)
    site.start_worker("d0-v3")
    site.roll_back()
    assert site.desk.keeper.percents() == {"v2": 100, "v3": 0}


def test_routers_agree_and_shares_outlast_every_router_and_every_worker_in_turn(site):
    other = site.start_router()
    site.set(v2=30)
    assert site.desk.keeper.is_stored.is_set()
    assert other.keeper.percents() == {"v1": 70, "v2": 30}
    for name in list(site.records):
        site.stop_worker(name)
    for name in ("d1-v2", "d1-v1"):
        site.start_worker(name)
    site.routers.clear()
    site.desk = site.start_router()
    assert list(site.desk.keeper.percents().items()) == [("v1", 70), ("v2", 30)]
    site.roll_back()
    assert site.desk.keeper.percents() == {"v1": 100, "v2": 0}


def test_two_changes_at_once_end_the_same_on_both_routers(site):
    other = site.start_router()
    other.keeper.change(SetRolloutRequest(shares=Shares(percents={"v2": 20})))
    assert not other.keeper.is_stored.is_set()
    site.set(v2=50)
    assert other.keeper.percents() == site.desk.keeper.percents() == {"v1": 50, "v2": 50}


@pytest.mark.parametrize(
    ("percents", "problem"),
    [
        ({"v3": 10}, "no ready decode worker has the weights 'v3'"),
        ({"v": 10}, "could be v1 or v2"),
        ({"v2": 101}, "from 0 to 100"),
        ({"v2": float("nan")}, "from 0 to 100"),
        ({"v1": 50, "v2": 10}, "add up to 60%"),
        ({"v1": 0, "v2": 0}, "add up to 0%"),
        ({}, "either"),
    ],
)
def test_bad_shares_change_nothing(site, percents, problem):
    site.set(v2=30)
    with pytest.raises(ValueError, match=problem):
        site.set(**percents)
    assert site.desk.keeper.percents() == {"v1": 70, "v2": 30}


def test_a_rollback_with_nowhere_to_go_says_so(site):
    with pytest.raises(ValueError, match="no rollout has begun"):
        site.roll_back()
    site.set(v2=100)
    site.stop_worker("d-v1")
    with pytest.raises(ValueError, match="has the weights v1"):
        site.roll_back()


def test_latencies_and_errors_are_kept_apart_by_version(site):
    stats = VersionStats(site.desk.fleet, site.desk.keeper)
    stats.observe("v1", RequestRecord(first_token_seconds=1, ended_seconds=3), 5)
    stats.observe("v2", RequestRecord(outcome="internal", error="failed"), 0)
    stats.observe("v2", RequestRecord(outcome="overloaded", error="full"), 0)
    old, new = stats.describe().versions
    assert (old.failed, old.first_token["p50"], old.inter_token["p95"]) == (0, 1, 0.5)
    assert (new.requests, new.failed, new.refused, dict(new.first_token)) == (2, 1, 1, {})

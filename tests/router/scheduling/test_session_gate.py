"""Admission by working set, and what the router does about the host tier."""

import pytest

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Load
from tests.support.routing import Desk, snapshot, text

FULL = Load(capacity_bytes=10**9, parked_bytes=10**9)
PAUSE_SECONDS = 5


class Agents:
    """Ten sessions in play on one worker, which has whatever it has not been told to `evict`."""

    def __init__(self, load=FULL, **admission):
        self.desk, self.load, self.lengths = Desk("d", **admission), load, {}
        for _ in range(2):
            self.play(range(10))

    def ask(self, number, **fields):
        self.lengths[number] = self.lengths.get(number, 500) + 10
        return self.desk.ask(text(self.lengths[number], number), **fields)

    def answer(self, call, number):
        call.request.output_token_ids.append(1)
        reuse = pb.Reuse(num_cached_tokens=call.plan.num_cached_tokens)
        self.desk.dispatcher.on_output(call.ticket, pb.Output(token_ids=[1], reuse=reuse))
        self.report(stored=[snapshot(text(self.lengths[number] - 1, number))])
        self.desk.finish(call)

    def play(self, numbers, seconds=PAUSE_SECONDS):
        for number in numbers:
            self.answer(self.ask(number, session_id=str(number)), number)
            self.desk.clock.run(self.desk.clock.now + seconds / len(numbers))
            self.report()

    def evict(self, *numbers):
        lengths = [(n, end) for n in numbers for end in range(509, self.lengths[n], 10)]
        self.report(evicted=[snapshot(text(end, n)).key for n, end in lengths])

    def overflow(self):
        """Sessions 0 and 1 lose their snapshots. The second loss sets a limit, and waits."""
        self.evict(0, 1)
        self.answer(self.ask(0), 0)
        return self.ask(1)

    def report(self, **fields):
        self.desk.report("d", load=self.load, **fields)


def test_no_session_waits_while_none_loses_its_snapshot():
    agents = Agents()
    agents.play(range(40))
    assert agents.ask(99).plan


def test_one_stray_loss_holds_nobody():
    agents = Agents()
    agents.evict(0)
    agents.play([0, *range(10, 20)])
    assert agents.ask(99).plan


@pytest.mark.parametrize(
    "options",
    [
        {"load": Load(capacity_bytes=10**9)},
        {"load": Load(capacity_bytes=10**9, parked_bytes=10**9, host_capacity_bytes=3 * 10**9)},
        {"session_wait_seconds": 0},
    ],
    ids=["purged", "room in the host tier", "turned off"],
)
def test_losses_hold_nobody_unless_the_tiers_are_full_and_the_gate_is_on(options):
    agents = Agents(**options)
    assert agents.overflow().plan and agents.ask(99).plan


def test_in_an_overflow_running_sessions_keep_their_place_and_others_wait_for_room_in_order():
    agents = Agents()
    lost, new = agents.overflow(), agents.ask(99)
    agents.play([0, *range(2, 10)])
    assert not (lost.plan or lost.error or new.plan or new.error)
    assert agents.desk.dispatcher.num_queued == 2
    while not lost.plan:
        agents.play(range(2, 10), seconds=1)
    assert not new.plan, "one has left, which makes room for one"
    agents.answer(lost, 1)
    for _ in range(3):
        agents.play(range(5, 10))
    assert new.plan


def test_an_id_keeps_a_sessions_place_when_its_history_is_rewritten():
    agents = Agents()
    agents.overflow()
    assert not agents.ask(50, session_id="unknown").plan
    assert agents.ask(51, session_id="5").plan


def test_a_session_that_another_router_served_is_not_new():
    agents = Agents()
    agents.overflow()
    agents.report(stored=[snapshot(text(499, 50))])
    assert agents.ask(50).plan


@pytest.mark.parametrize(
    "fields",
    [{"tenant": "other"}, {"output_token_ids": [1]}],
    ids=["a tenant under its share", "a stream that moves"],
)
def test_these_do_not_wait(fields):
    agents = Agents()
    agents.overflow()
    assert agents.ask(50, **fields).plan and agents.desk.ask(text(20, 51)).plan


def test_a_session_that_is_evicted_while_its_turn_queues_is_held_there():
    agents = Agents()
    agents.evict(0)
    agents.answer(agents.ask(0), 0)
    busy = [agents.desk.ask(text(9, seed), priority=-1) for seed in range(100, 164)]
    queued = agents.ask(1)
    assert all(call.plan for call in busy) and not queued.plan
    agents.evict(1)
    for call in busy:
        agents.desk.finish(call)
    assert not queued.plan and agents.desk.dispatcher.num_queued == 1


def test_overdue_sessions_go_in_one_at_a_time():
    agents = Agents(session_wait_seconds=3)
    calls = [agents.overflow(), agents.ask(50), agents.ask(51)]
    agents.play([0, *range(2, 10)], seconds=3.5)
    assert [bool(call.plan) for call in calls] == [True, False, False]
    agents.answer(calls[0], 1)
    agents.play([0, *range(2, 10)], seconds=3)
    assert [bool(call.plan) for call in calls] == [True, True, False]


@pytest.mark.parametrize("limit", [{"first_token_seconds": 2}, {"max_queue_seconds": 2}])
def test_a_held_request_is_refused_with_a_time_to_retry(limit):
    agents = Agents(**limit)
    held = agents.overflow()
    agents.play([0, *range(2, 10)], seconds=3)
    assert held.error.code == pb.Error.OVERLOADED and held.error.retry_after_seconds >= 1
    assert not agents.desk.dispatcher.num_queued


@pytest.mark.parametrize("relief", ["a new worker", "an idle cluster", "its client leaves"])
def test_a_hold_ends_with(relief):
    agents = Agents()
    held = agents.overflow()
    if relief == "a new worker":
        agents.desk.join("d1")
    elif relief == "its client leaves":
        agents.desk.finish(held)
    agents.desk.clock.run(agents.desk.clock.now + (4 if relief == "an idle cluster" else 0.2))
    agents.report()
    assert bool(held.plan) == (relief != "its client leaves")
    assert not agents.desk.dispatcher.num_queued


def on_host(tokens):
    info = snapshot(tokens)
    info.is_on_host = True
    return info


def test_the_cache_is_preferred_to_a_host_tier_and_the_reason_names_the_tier():
    desk, history = Desk("d0", "d1"), text(3000)
    desk.report("d0", stored=[on_host(history)])
    desk.finish(reloaded := desk.ask(text(3010)))
    assert "d0 resumes at 3000 tokens from its host tier" in reloaded.plan.reason
    desk.park("d1", history)
    resumed = desk.ask(text(3010)).plan
    assert resumed.decode == "d1" and "host tier" not in resumed.reason
    assert resumed.first_token_seconds < reloaded.plan.first_token_seconds


def test_a_reload_starts_once_while_its_request_still_queues():
    desk, history = Desk(), text(3000)
    desk.join("d", max_running=1)
    desk.report("d", stored=[on_host(history)])
    running, queued = desk.ask(text(10, 1)), desk.ask(text(3010))
    desk.wait(1)
    assert not queued.plan
    assert [command.reload for command in desk.commands["d"]] == [snapshot(history).key]
    desk.park("d", history)
    desk.finish(running)
    assert queued.plan.num_cached_tokens == 3000 and "host tier" not in queued.plan.reason

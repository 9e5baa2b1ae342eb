"""Sharing one computation, checkpoints, and requests that move or leave."""

import pytest

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Load, Step
from tests.support.routing import Desk, snapshot, text

SHARED = text(2048)


def sibling(seed):
    return SHARED + text(300, seed)


def test_requests_that_arrive_together_wait_for_one_computation():
    desk = Desk("p0", "p1", "d", gathers=True)
    calls = [desk.ask(sibling(seed)) for seed in (1, 2, 3)]
    desk.wait(0.06)
    (leader,) = (call for call in calls if call.plan)
    assert list(leader.request.checkpoints) == [2048]
    desk.park(leader.plan.prefill, SHARED)
    assert sorted(call.plan.num_cached_tokens for call in calls) == [0, 2048, 2048]


def test_a_latecomer_has_the_running_prefill_keep_a_state():
    desk = Desk("p", "d")
    _, second, third = (desk.ask(sibling(seed)) for seed in (1, 2, 3))
    (command,) = desk.commands["p"]
    assert (command.keep.key, command.keep.num_tokens) == (snapshot(SHARED).key, 2048)
    assert not second.plan and not third.plan
    desk.park("p", SHARED)
    assert second.plan.num_cached_tokens == third.plan.num_cached_tokens == 2048


@pytest.mark.parametrize("mishap", ["too late", "cancelled", "no state kept"])
def test_when_the_leader_fails_them_one_follower_leads(mishap):
    desk = Desk("p0", "p1", "d")
    first, *followers = (desk.ask(sibling(seed)) for seed in (1, 2, 3))
    if mishap == "too late":
        desk.report(first.plan.prefill, not_kept=[snapshot(SHARED).key])
    elif mishap == "cancelled":
        desk.finish(first)
    else:
        desk.dispatcher.on_prefilled(first.ticket)
    (leader,) = (call for call in followers if call.plan)
    assert list(leader.request.checkpoints) == [2048]


def test_equal_prompts_share_all_but_the_last_token():
    desk, prompt = Desk("p", "d"), text(1000)
    first, second = desk.ask(prompt), desk.ask(prompt)
    assert not second.plan and not desk.commands["p"] and not first.request.checkpoints
    desk.park("p", prompt[:-1])
    assert second.plan.num_cached_tokens == 999


def test_other_salts_and_scored_prompts_wait_for_nobody():
    desk = Desk("d0", "d1", "d2")
    desk.park("d0", SHARED[:1000])
    desk.ask(SHARED)
    assert desk.ask(SHARED, cache_salt="other").plan.num_cached_tokens == 0
    assert desk.ask(SHARED, sampling=pb.Sampling(prompt_logprobs=1)).plan.num_cached_tokens == 0


@pytest.mark.parametrize("length", [1023, 1024, 1025, 1087])
def test_a_prefix_seen_twice_gets_a_checkpoint_within_one_chunk_of_its_end(length):
    desk, calls = Desk("p0", "p1", "d"), []
    for seed in (1, 2):
        calls.append(desk.ask(SHARED[:length] + text(300, seed)))
        desk.finish(calls[-1])
    assert [list(call.request.checkpoints) for call in calls] == [[], [length // 64 * 64]]


def test_a_next_turn_asks_for_no_checkpoint():
    desk = Desk("d")
    desk.finish(desk.ask(SHARED))
    desk.park("d", SHARED[:-1])
    assert not desk.ask(sibling(1)).request.checkpoints


def test_leaving_at_any_stage_returns_every_count():
    desk = Desk("p", "d", gathers=True)
    calls = [desk.ask(sibling(seed)) for seed in (1, 2)]
    calls += [desk.ask(text(9000, seed)) for seed in range(3, 9)]
    desk.wait(0.2)
    desk.dispatcher.on_prefilled(next(call for call in calls if call.plan).ticket)
    assert desk.dispatcher.num_queued
    for call in reversed(calls):
        desk.finish(call)
    calls.append(desk.ask(text(9000, 10)))
    desk.finish(calls[-1])
    desk.wait(1)
    assert not calls[-1].plan and not desk.dispatcher.num_queued
    for view in desk.dispatcher.loads():
        assert view.num_prefills == view.num_streams == view.backlog_seconds == 0


def test_a_request_that_moves_skips_the_queue_and_keeps_its_weights():
    desk = Desk(max_queued_requests=0)
    desk.join("d-old", traits={"weights": "a"})
    call = desk.ask(SHARED)
    desk.join("d-same", traits={"weights": "a", "layout": "2"}, max_running=1)
    desk.fleet.leave(desk.fleet.workers["d-old"])
    assert desk.ask(text(100, 1)).plan.decode == "d-same"
    desk.join("d-new", traits={"weights": "b"})
    desk.dispatcher.submit(call.ticket)
    assert [plan.decode for plan in call.plans] == ["d-old", "d-same"]


def test_slowing_one_prefill_worker_moves_only_its_own_sessions():
    names = ["p0", "p1", "p2", "p3"]
    desk, homes = Desk(*names, "d"), names * 16
    for seed, name in enumerate(homes):
        desk.park(name, SHARED)
        desk.park(name, sibling(seed))

    def next_turns(slowdown):
        for name in names * 20:
            seconds = 0.5 * (slowdown if name == "p0" else 1)
            desk.report(name, step=Step(num_prefill_tokens=1000, num_chunks=1, seconds=seconds))
        for seed in range(len(homes)):
            call = desk.ask(sibling(seed) + text(200, slowdown), route=pb.ROUTE_DISAGGREGATED)
            desk.finish(call)
            yield call.plan.prefill

    assert list(next_turns(1)) == homes
    moved = [now != home for now, home in zip(next_turns(5), homes, strict=True)]
    assert moved == [home == "p0" for home in homes]


def test_work_from_another_router_counts():
    desk = Desk("p0", "p1", "d")
    desk.report("p0", load=Load(num_running=2, num_pending_prefill_tokens=20_000))
    assert desk.ask(SHARED).plan.prefill == "p1"


def test_what_no_worker_can_take_is_refused_with_the_reason():
    assert Desk().ask([1]).error.code == pb.Error.UNAVAILABLE
    desk = Desk()
    desk.join("d", max_tokens=2048)
    error = desk.ask(SHARED).error
    assert error.code == pb.Error.INVALID and "context of 2048" in error.message


def test_a_request_under_which_a_worker_died_goes_to_one_worker_and_still_resumes():
    desk, tokens = Desk("p", "d"), list(range(3000))
    call = desk.ask(tokens, route=pb.ROUTE_DISAGGREGATED)
    assert call.plan.prefill == "p"
    desk.park("p", tokens[:2000])
    call.ticket.is_suspect = True
    desk.dispatcher.submit(call.ticket)
    assert (call.plan.prefill, call.plan.decode, call.plan.source.holder) == (None, "d", "p")

from collections import Counter

import pytest

from cluster_api.proto import generation_pb2 as pb
from tests.support.routing import Desk, text


def one_slot(**admission):
    """A desk whose only slot is taken, and the call that took it."""
    desk = Desk(**admission)
    desk.join("d", max_running=1)
    return desk, desk.ask(text(10, "first"))


def serve_in_turn(desk, running, calls):
    order = []
    while True:
        running.request.output_token_ids.extend([0] * running.request.sampling.max_tokens)
        desk.finish(running)
        running = next((call for call in calls if call.plan and call not in order), None)
        if running is None:
            return order
        order.append(running)


def test_defaults_refuse_nothing_that_a_small_cpu_cluster_is_ordinarily_asked():
    desk = Desk("p", "d")
    calls = [desk.ask(text(30_000))] + [desk.ask(text(2000, seed)) for seed in range(1, 65)]
    desk.wait(300)
    assert not any(call.error for call in calls)


def test_a_request_that_would_miss_the_target_is_refused_at_once_and_unplaced():
    desk = Desk("d", first_token_seconds=4.5)
    desk.calibrate("d")
    calls = [desk.ask(text(2000, seed)) for seed in range(10)]
    assert [bool(call.error) for call in calls] == [False] * 3 + [True] * 7
    assert not any(call.plan for call in calls if call.error)
    assert calls[-1].error.code == pb.Error.OVERLOADED
    assert 1 <= calls[-1].error.retry_after_seconds <= 4
    assert desk.dispatcher.num_refused == 7


def test_before_it_has_timed_prompts_it_refuses_only_what_has_really_waited_too_long():
    desk = Desk("d", first_token_seconds=4)
    calls = [desk.ask(text(2000, seed)) for seed in range(10)]
    desk.wait(3.9)
    assert not any(call.error for call in calls)
    desk.wait(0.2)
    assert [bool(call.error) for call in calls] == [False] + [True] * 9


def test_a_prompt_too_long_for_the_target_is_served_by_an_idle_cluster():
    assert Desk("p", "d", first_token_seconds=0.5).ask(text(30_000)).plan


@pytest.mark.parametrize("limit", [{"max_queued_requests": 3}, {"max_queued_tokens": 300}])
def test_the_queue_is_bounded(limit):
    desk, _ = one_slot(**limit)
    calls = [desk.ask(text(100, seed)) for seed in range(5)]
    assert [bool(call.error) for call in calls] == [False] * 3 + [True] * 2


def test_nothing_waits_past_its_limit():
    desk, _ = one_slot(max_queue_seconds=5)
    call = desk.ask(text(100))
    desk.wait(4)
    assert not call.error
    desk.wait(2)
    assert call.error.code == pb.Error.OVERLOADED


def test_those_that_wait_are_told_when_the_last_worker_leaves():
    desk, _ = one_slot()
    calls = [desk.ask(text(100, seed)) for seed in range(9)]
    desk.fleet.leave(desk.fleet.workers["d"])
    assert {call.error.code for call in calls} == {pb.Error.UNAVAILABLE}


def test_a_full_queue_drops_the_flood_and_not_the_newcomer():
    desk, _ = one_slot(max_queued_requests=4)
    flood = [desk.ask(text(100, seed), tenant="flood") for seed in range(4)]
    assert not desk.ask(text(100, 9), tenant="quiet").error
    assert not desk.ask(text(100, 8), tenant="flood", priority=-1).error
    assert [bool(call.error) for call in flood] == [False, False, True, True]


def test_lower_priorities_go_first():
    desk, running = one_slot()
    calls = [desk.ask(text(100, p), priority=p, tenant=str(p % 2)) for p in (5, 0, -3, 2)]
    assert [c.request.priority for c in serve_in_turn(desk, running, calls)] == [-3, 0, 2, 5]


@pytest.mark.parametrize(
    ("weights", "prompt", "answer", "ratio"),
    [({}, 100, 25, 1), ({"a": 3}, 100, 25, 3), ({}, 700, 25, 4), ({}, 100, 175, 4)],
)
def test_tenants_share_by_weight_and_token_cost(weights, prompt, answer, ratio):
    desk, running = one_slot(tenant_weights=weights)
    calls = [
        desk.ask(text(size, tenant + str(i)), tenant=tenant, sampling=pb.Sampling(max_tokens=out))
        for tenant, size, out in (("b", prompt, answer), ("a", 100, 25))
        for i in range(40)
    ]
    served = Counter(call.request.tenant for call in serve_in_turn(desk, running, calls)[:40])
    assert served["a"] == pytest.approx(40 * ratio / (ratio + 1), abs=1)


def test_a_tenant_saves_up_no_share_while_it_is_away():
    desk, running = one_slot()
    for seed in range(50):
        desk.finish(running)
        running = desk.ask(text(100, seed), tenant="a")
    calls = [desk.ask(text(100, t + str(i)), tenant=t) for t in "ba" for i in range(10)]
    first = serve_in_turn(desk, running, calls)[:10]
    assert 4 <= sum(call.request.tenant == "a" for call in first) <= 6


def test_long_prefills_do_not_hold_a_short_one_behind_them():
    desk = Desk("p", "d")
    forced = {"route": pb.ROUTE_DISAGGREGATED}
    long = [desk.ask(text(30_000, seed), **forced) for seed in range(8)]
    assert [bool(call.plan) for call in long] == [True] + [False] * 7
    assert desk.ask(text(200, 9), **forced).plan.first_token_seconds < 2


def test_a_short_request_passes_any_number_of_overdue_long_ones():
    desk, forced = Desk("p", "d"), {"route": pb.ROUTE_DISAGGREGATED}
    long = [desk.ask(text(30_000, seed), **forced) for seed in range(12)]
    desk.wait(300)
    assert desk.ask(text(200, 99), **forced).plan
    assert sum(bool(call.plan) for call in long) == 1


def test_a_long_queue_leaves_no_prefill_worker_idle():
    desk = Desk("p", "d")
    calls = [desk.ask(text(2000, seed)) for seed in range(30)]
    for _ in range(5):
        for call in [call for call in calls if call.plan and call.plan.prefill]:
            calls.remove(call)
            desk.finish(call)
        assert any(call.plan and call.plan.prefill for call in calls)


def test_short_requests_do_not_starve_a_long_one():
    desk, running = one_slot()
    long = desk.ask(text(2000))
    early = desk.ask(text(100, 1))
    desk.wait(10)
    late = desk.ask(text(100, 2))
    assert serve_in_turn(desk, running, [long, early, late]) == [early, long, late]

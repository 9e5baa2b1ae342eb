"""Placement beside streams, on a shared GPU and in a data-parallel group, at 93 layers' costs."""

import pytest

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Load, PullResult, Step
from tests.support.routing import Desk, text

HISTORY = text(60_000)
SIZES = {"row_bytes_per_token": 27_648, "state_bytes": 56_000_000, "max_step_tokens": 8192}


def gpus(*names, is_shared=True, bytes_per_second=100e9, **fields):
    desk = Desk()
    for name in names:
        desk.join(name, devices=["gpu" if is_shared else name], **SIZES, **fields)
    for size in (10**8, 10**9) * 3:
        seconds = 0.005 + size / bytes_per_second
        pull = PullResult(outcome="PULLED", source="PEER", moved_bytes=size, seconds=seconds)
        desk.report(names[0], pulls=[pull])
    return desk


def start_streams(desk, count):
    calls = []
    for seed in range(count):
        calls.append(desk.ask(text(50, f"stream {seed}"), route=pb.ROUTE_LOCAL))
        calls[-1].request.output_token_ids.append(0)
        desk.dispatcher.on_output(calls[-1].ticket, pb.Output(token_ids=[0]))
    return calls


def small_turn(desk, holder="d"):
    desk.park(holder, HISTORY)
    return desk.ask(HISTORY + text(600, 1)).plan


@pytest.mark.parametrize(
    ("num_streams", "bytes_per_second", "is_prefill_busy", "expected"),
    [
        (4, 100e9, False, "p"),
        (0, 100e9, False, None),
        (4, 2e9, False, None),
        (4, 100e9, True, None),
    ],
    ids=[
        "streams would suffer",
        "no streams",
        "a slow link",
        "the prefill worker is in long steps",
    ],
)
def test_where_a_small_turn_runs(num_streams, bytes_per_second, is_prefill_busy, expected):
    desk = gpus("p", "d", bytes_per_second=bytes_per_second)
    start_streams(desk, num_streams)
    if is_prefill_busy:
        assert desk.ask(text(100_000, 2)).plan.prefill == "p"
    assert small_turn(desk).prefill == expected


@pytest.mark.parametrize(
    ("is_shared", "sessions", "is_used"),
    [
        (False, None, True),
        (True, None, False),
        (False, "writing", False),
        (False, "just answered", False),
        (False, "long gone", True),
    ],
)
def test_long_prompts_use_a_decode_worker_only_if_it_is_unwanted_and_has_its_own_gpu(
    is_shared, sessions, is_used
):
    desk = gpus("p", "d", is_shared=is_shared)
    for call in start_streams(desk, 2 * bool(sessions)):
        if sessions != "writing":
            desk.finish(call)
    desk.wait(300 * (sessions == "long gone"))
    calls = [desk.ask(text(40_000, seed)) for seed in range(8)]
    assert any(call.plan and not call.plan.prefill for call in calls) == is_used


@pytest.mark.parametrize(("domain", "expected"), [("", None), ("group", "p")])
def test_an_empty_rank_takes_no_prompt_that_would_stall_its_groups_streams(domain, expected):
    desk = gpus("d0", is_shared=False, failure_domain=domain)
    start_streams(desk, 8)
    desk.join("d1", devices=["d1"], failure_domain=domain, **SIZES)
    desk.join("p", devices=["p"], **SIZES)
    assert small_turn(desk, "d1").prefill == expected


def test_a_worker_that_leaves_shares_nothing_any_more():
    desk = gpus("p", "d")
    desk.fleet.leave(desk.fleet.workers["p"])
    assert [list(view.same_device) for view in desk.dispatcher.loads()] == [[]]


def test_a_prompt_waits_for_shorter_and_more_urgent_ones_only():
    def wait(num_tokens, priority=0):
        desk = gpus("p", "d")
        desk.ask(text(100_000, 1))
        return desk.ask(text(num_tokens, 2), priority=priority).plan is None

    assert not wait(50_000) and not wait(120_000, priority=-1)
    assert wait(120_000) and wait(50_000, priority=1)


def test_a_prompt_that_is_nearly_done_is_not_overtaken():
    desk = gpus("p", "d")
    desk.ask(text(100_000, 1))
    desk.report("p", step=Step(num_prefill_tokens=60_000, num_chunks=1))
    assert desk.ask(text(50_000, 2)).plan is None


def test_a_long_remote_prefill_keeps_no_turn_out_of_the_decode_workers_memory():
    desk = gpus("p", "d")
    desk.report("d", load=Load(capacity_bytes=3_000_000_000))
    assert desk.ask(text(100_000, 2)).plan.prefill == "p"
    assert desk.ask(text(20_000, 3)).plan


@pytest.mark.parametrize(("is_shared", "expected"), [(True, None), (False, "p")])
def test_a_handoff_spares_later_turns_only_if_it_takes_the_prompt_to_another_gpu(
    is_shared, expected
):
    desk = gpus("p", "d", is_shared=is_shared, bytes_per_second=30e9)
    for call in start_streams(desk, 8):
        desk.finish(call)
    step = Step(num_prefill_tokens=8192, num_prefill_pairs=8192**2 // 2, num_chunks=1, seconds=0.33)
    for _ in range(10):
        desk.report("d", step=step)
    assert desk.ask(text(8192, 1)).plan.prefill == expected

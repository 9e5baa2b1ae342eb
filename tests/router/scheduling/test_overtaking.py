"""Requests that fit a decode worker's memory, behind one that does not."""

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Load
from tests.support.routing import Desk, text

ROW_BYTES = 27_648


def start(desk, num_tokens, seed, **fields):
    call = desk.ask(text(num_tokens, seed), **fields)
    if call.plan:
        desk.dispatcher.on_output(call.ticket, pb.Output(token_ids=[0]))
    return call


def blocked_desk():
    """A stream holds 60,000 tokens of 100,000, and 50,000 more wait."""
    desk = Desk()
    desk.join("d", devices=["gpu"], row_bytes_per_token=ROW_BYTES, max_step_tokens=8192)
    desk.park("d", text(49_990, "large"))
    desk.report("d", load=Load(capacity_bytes=100_000 * ROW_BYTES))
    running = start(desk, 60_000, "running")
    large = start(desk, 50_000, "large")
    assert running.plan and not large.plan
    return desk, running, large


def test_a_smaller_request_uses_the_memory_that_is_too_little_for_a_large_one():
    desk, running, large = blocked_desk()
    assert start(desk, 20_000, 1).plan
    assert not large.plan
    desk.finish(running)
    assert large.plan


def test_overtaking_ends_at_four_times_the_length_of_the_request_that_waits():
    desk, running, large = blocked_desk()
    for seed in range(10):
        call = start(desk, 20_000, seed)
        assert call.plan
        desk.finish(call)
    behind = start(desk, 20_000, "behind")
    assert not behind.plan
    desk.finish(running)
    assert large.plan and behind.plan


def test_a_less_urgent_request_leaves_the_memory_for_one_that_waits():
    desk, _, _ = blocked_desk()
    assert not start(desk, 20_000, 1, priority=1).plan

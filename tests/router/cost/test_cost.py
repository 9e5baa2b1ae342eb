import random

import pytest

from cluster_api.proto.generation_pb2 import Reuse
from cluster_api.proto.worker_pb2 import Hello, Load, PullResult, Step
from router.cost.model import CostModel, Speed, SpeedWithHistory, amounts_of
from tests.support.routing import Desk

CPU = Speed(0.012, 1 / 1200, 1e-7, 0.002, 1e-6)
GPU = Speed(0.004, 1 / 30_000, 1e-10, 5e-5, 1e-9)
DEEP = SpeedWithHistory.of(0.007, 1.2e-5, 3.7e-10, 1e-4, 8e-9, 0.12, 2.7e-7)


def step_on(speed, start=0, count=0, decodes=0, factor=1.0):
    step = Step(
        num_prefill_tokens=count,
        num_prefill_pairs=count * (2 * start + count) // 2,
        num_chunks=int(count > 1),
        num_history_tokens=start * (count > 1),
        num_decodes=decodes,
        num_decode_pairs=decodes * 3000,
    )
    step.seconds = factor * sum(a * b for a, b in zip(speed.rates, amounts_of(step), strict=True))
    return step


@pytest.mark.parametrize("step_tokens", [1024, 16_384])
@pytest.mark.parametrize("speed", [CPU, GPU], ids=["cpu", "gpu"])
def test_a_few_requests_calibrate_it_despite_slow_first_calls(speed, step_tokens):
    model, noise = CostModel(Hello(role="prefill", max_step_tokens=step_tokens)), random.Random(0)
    for round_ in range(4):
        steps = [(start, 1000, 0) for start in range(0, 8000, 1000)] + [(0, 0, 1), (0, 0, 20)]
        for index, shape in enumerate(steps):
            step = step_on(speed, *shape, factor=noise.uniform(0.9, 1.1))
            step.seconds += 20 * (round_ == 0 and index in (0, 1, 8, 9))
            model.observe_step(step, now=round_ * 10.0)
    for length in (1000, 8000):
        expected = speed.prefill_seconds(0, length, 1000)
        assert model.speed.prefill_seconds(0, length, 1000) == pytest.approx(expected, rel=0.15)
    gap = model.speed.step + model.speed.stream_seconds(20, 60_000)
    assert gap == pytest.approx(step_on(speed, decodes=20).seconds, rel=0.15)


def test_small_prompts_outside_the_captured_graphs_do_not_make_decoding_look_slow():
    model, draw = CostModel(Hello(role="decode", max_step_tokens=4096)), random.Random(0)
    for now in range(60):
        prompt = draw.randrange(15_000), draw.choice([5, 30, 100, 500, 4000])
        for shape in ((*prompt, draw.randrange(8)), (0, 0, draw.randrange(1, 8))):
            step = step_on(GPU, *shape)
            step.seconds = max(step.seconds, 0.018 * bool(step.num_prefill_tokens))
            model.observe_step(step, now)
    gap = model.speed.step + model.speed.stream_seconds(1, 3000)
    assert gap == pytest.approx(0.004, rel=0.15)
    assert model.speed.prefill_seconds(8000, 8080, 4096) == pytest.approx(0.018, rel=0.15)


def test_a_prompts_last_token_does_not_lower_the_price_of_a_step_with_a_prompt():
    model = CostModel(Hello(devices=["gpu"], max_step_tokens=8192))
    for start in range(40_000, 130_000, 10_000):
        last = Step(num_prefill_tokens=1, num_prefill_pairs=start, seconds=0.009)
        for step in (step_on(DEEP, start, 700), last, last):
            model.observe_step(step, now=0)
    expected = DEEP.prefill_seconds(60_000, 60_050, 8192)
    assert model.speed.prefill_seconds(60_000, 60_050, 8192) == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize("factor", [0.3, 1, 3])
def test_one_cold_prompt_and_five_turns_calibrate_a_deep_model(factor):
    model = CostModel(Hello(devices=["gpu"], max_step_tokens=8192))
    chunks = [(start, 8192) for start in range(0, 65_536, 8192)]
    for start, count in chunks + [(66_000 + 3000 * i, 300 * (i + 1)) for i in range(5)]:
        for step in (step_on(DEEP, start, count, 0, factor), step_on(DEEP, 0, 0, 1, factor)):
            model.observe_step(step, now=0)
    for span in ((0, 100_000, 8192), (0, 100_000, 4096), (90_000, 90_500, 8192)):
        expected = factor * DEEP.prefill_seconds(*span)
        assert model.speed.prefill_seconds(*span) == pytest.approx(expected, rel=0.25)


@pytest.mark.parametrize("seconds", [30.0, 0.0, -1.0, float("nan"), float("inf")])
def test_one_wild_timing_changes_nothing(seconds):
    model = CostModel(Hello(role="prefill", max_step_tokens=16_384))
    guess = model.speed
    model.observe_step(Step(num_prefill_tokens=1000, num_chunks=1, seconds=seconds), now=0)
    assert model.speed == guess


def test_peers_and_the_pool_are_timed_apart():
    model = CostModel(Hello())
    for size in (10**6, 10**8, 10**9) * 3:
        for source, rate in ((Reuse.PEER, 400e9), (Reuse.POOL, 0.5e9)):
            seconds = 0.002 + size / rate
            result = PullResult(outcome="PULLED", source=source, moved_bytes=size, seconds=seconds)
            model.observe_pull(result, now=0)
    model.observe_pull(PullResult(outcome="FAILED", seconds=4), now=9)
    assert model.peer.seconds(10**9) == pytest.approx(0.0045, rel=0.2)
    assert model.pool.seconds(10**9) == pytest.approx(2.0, rel=0.2)


def test_a_layout_whose_ranks_each_read_the_rows_is_priced_by_what_its_pulls_take():
    model = CostModel(Hello(tensor_parallel_size=8))
    for size in (10**6, 10**8, 10**9) * 3:
        sizes = {"snapshot_bytes": size, "moved_bytes": 8 * size}
        result = PullResult(outcome="PULLED", source="PEER", seconds=0.002 + size / 1e9, **sizes)
        model.observe_pull(result, now=0)
    assert model.peer.seconds(10**9) == pytest.approx(1.0, rel=0.2)


def test_a_slow_worker_is_noticed_and_later_forgiven_but_one_stall_is_not_slowness():
    desk = Desk("p0", "p1", "p2")

    def slowdowns():
        return [view.slowdown for view in desk.dispatcher.loads()]

    for name in ("p0", "p1", "p2") * 5:
        desk.report(name, step=step_on(CPU, count=1000))
    desk.report("p0", step=step_on(CPU, count=1000, factor=100))
    assert slowdowns() == [1, 1, 1]
    for name in ("p0", "p1", "p2") * 20:
        desk.report(name, step=step_on(CPU, count=1000, factor=5 if name == "p2" else 1))
    assert slowdowns() == [1, 1, pytest.approx(5, rel=0.1)]
    desk.wait(120)
    assert slowdowns() == [1, 1, 1]


K3_SIZES = {"row_bytes_per_token": 27_648, "state_bytes": 449_372_160, "tensor_parallel_size": 8}


def view_of(**fields):
    desk = Desk()
    desk.join("d", **K3_SIZES | fields)
    return desk.dispatcher.cluster.trackers[desk.fleet.workers["d"]].view


def test_a_rank_holds_its_share_of_spread_rows_and_a_state_for_each_draft():
    state, plain = K3_SIZES["state_bytes"] // 8, view_of()
    assert plain.running_bytes(1000) == plain.rank_bytes(1000) == 27_648_000 + state
    spread = view_of(rank_bytes_per_token=27_648 // 8, rank_bytes_per_request=8 * state)
    assert spread.running_bytes(1000) == 3_456_000 + 8 * state
    assert spread.rank_bytes(1000) == 3_456_000 + state
    assert view_of(pipeline_parallel_size=2).rank_bytes(0) == state // 2


@pytest.mark.parametrize(("num_states", "num_admitted"), [(1, 8), (8, 2)])
def test_speculation_leaves_room_for_fewer_requests(num_states, num_admitted):
    desk, state = Desk(), K3_SIZES["state_bytes"] // 8
    desk.join("d", **K3_SIZES, rank_bytes_per_token=1, rank_bytes_per_request=num_states * state)
    desk.calibrate("d")
    desk.report("d", load=Load(capacity_bytes=20 * state))
    calls = [desk.ask([index] * 10) for index in range(8)]
    assert sum(call.plan is not None for call in calls) == num_admitted


def test_each_layout_learns_its_own_rates():
    desk = Desk()
    for name, spread in (("d1", 1), ("d2", 0), ("d3", 8)):
        desk.join(name, **K3_SIZES, decode_context_parallel_size=spread)
    desk.calibrate("d1")
    for name in desk.fleet.workers:
        desk.report(name)
    views = [tracker.view for tracker in desk.dispatcher.cluster.trackers.values()]
    assert [view.is_measured for view in views] == [True, True, False]

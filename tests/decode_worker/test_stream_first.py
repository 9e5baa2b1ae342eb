import pytest

from cluster_api.config.worker import DecodeConfig
from cluster_api.proto.worker_pb2 import Step
from decode_worker.policy import MAX_CREDIT_SECONDS, OVERDRAFT_SECONDS, StreamFirstPolicy
from engine_host.step_policy import PendingPrompt, StepInputs

LONG = PendingPrompt("long", 100_000, 100_000)


def plan(policy, *prompts, num_streams=8):
    return policy.plan(StepInputs(prompts, 8192, num_streams, 1000, 100))


def test_steps_are_full_without_streams_and_half_beside_them():
    policy = StreamFirstPolicy(DecodeConfig())
    assert plan(policy, LONG, num_streams=0) == {"long": 8192}
    assert plan(policy, LONG) == {"long": 4096}


@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
def test_prompts_take_their_share_of_the_streams_time_and_no_more(share):
    policy, seconds = StreamFirstPolicy(DecodeConfig(prefill_share=share)), {True: 0, False: 0}
    for _ in range(5000):
        has_prompt = len(plan(policy, LONG))
        step = Step(num_decodes=8, num_chunks=has_prompt, seconds=0.4 if has_prompt else 0.01)
        policy.observe(step)
        seconds[has_prompt] += step.seconds
        assert seconds[True] <= seconds[False] * share / (1 - share) + MAX_CREDIT_SECONDS + 0.401
    assert seconds[True] / sum(seconds.values()) == pytest.approx(share, abs=0.02)


def test_a_small_turn_does_not_wait_out_a_large_chunks_debt():
    policy = StreamFirstPolicy(DecodeConfig())
    policy.observe(Step(num_decodes=8, num_chunks=1, seconds=1.4))
    assert plan(policy, LONG) == {}
    assert plan(policy, LONG, PendingPrompt("turn", 650, 650)) == {"turn": 650}


def test_endless_small_turns_neither_pass_the_share_nor_starve_a_long_prompt():
    policy, seconds = StreamFirstPolicy(DecodeConfig()), {True: 0, False: 0}
    num_chunks = 0
    for turn in range(5000):
        grants = plan(policy, LONG, PendingPrompt(f"turn{turn}", 13, 13))
        num_chunks += "long" in grants
        taken = 0.4 if "long" in grants else 0.05 if grants else 0.01
        policy.observe(Step(num_decodes=8, num_chunks=len(grants), seconds=taken))
        seconds[bool(grants)] += taken
        assert seconds[True] <= seconds[False] + MAX_CREDIT_SECONDS + OVERDRAFT_SECONDS + 0.451
    assert num_chunks * 0.4 > seconds[True] / 2


def test_a_last_token_never_waits_for_credit():
    policy = StreamFirstPolicy(DecodeConfig())
    policy.observe(Step(num_decodes=8, num_chunks=1, seconds=9))
    assert plan(policy, LONG, PendingPrompt("handed", 1, 1)) == {"handed": 1}


@pytest.mark.parametrize(
    ("unoffered", "part", "takes_memory"),
    [(100_000, 0, False), (50_000, 16_384, False), (30_000, 16_384, True), (0, 700, True)],
)
def test_a_handoff_takes_memory_only_near_the_end_of_its_prefill(unoffered, part, takes_memory):
    handoff = PendingPrompt(
        "far", 1, 1, 990, is_pulling=True, num_unoffered_rows=unoffered, num_part_rows=part
    )
    grants = plan(StreamFirstPolicy(DecodeConfig()), handoff, PendingPrompt("turn", 700, 700, 100))
    assert grants == ({"far": 0} if takes_memory else {"turn": 700})

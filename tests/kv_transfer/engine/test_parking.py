"""A turn resumes from what an earlier one left on the same engine, and equals a cold run."""

import pytest

from tests.support.answers import assert_same, fresh_salt, prompt_of
from tests.support.rig import ask

pytestmark = pytest.mark.engine


def test_two_continuations_of_one_state_are_both_right(rig):
    salt, prompt = fresh_salt(), prompt_of(100)
    history = prompt + rig.run(ask(prompt, salt)).tokens
    turns = [history + prompt_of(30, seed) for seed in range(2)]
    for turn, warm in zip(turns, rig.run(*(ask(turn, salt) for turn in turns)), strict=True):
        assert (warm.cached, warm.source, warm.miss) == (len(history) - 1, "LOCAL", "new_tokens")
        assert_same(warm, rig.run(ask(turn)))


def test_an_answer_that_ends_on_a_stop_token_is_parked(rig):
    salt, prompt = fresh_salt(), prompt_of(50)
    stop = rig.run(ask(prompt)).tokens[3]
    history = prompt + rig.run(ask(prompt, salt, stop_token_ids=[stop], max_tokens=20)).tokens
    warm = rig.run(ask([*history, 40, 41], salt))
    assert history[-1] == stop
    assert warm.cached >= len(history) - 1
    assert_same(warm, rig.run(ask([*history, 40, 41])))


@pytest.mark.parametrize("num_steps", [1, 2, 5])
def test_an_abort_with_a_step_in_flight_parks_no_wrong_state(rig, num_steps):
    salt, prompt = fresh_salt(), prompt_of(50)
    turn = prompt + rig.run(ask(prompt, max_tokens=9)).tokens
    rig.abort_after(ask(prompt, salt, max_tokens=50), num_steps)
    assert_same(rig.run(ask(turn, salt)), rig.run(ask(turn)))


@pytest.mark.parametrize("num_kept", [0, 3])
def test_a_turn_that_leaves_the_last_answer_resumes_at_the_end_of_its_prompt(rig, num_kept):
    salt, prompt = fresh_salt(), prompt_of(100)
    answer = rig.run(ask(prompt, salt, max_tokens=8)).tokens
    turn = [*prompt, *answer[:num_kept], answer[num_kept] ^ 1, *prompt_of(20)]
    warm = rig.run(ask(turn, salt))
    assert warm.cached == len(prompt) - 1
    assert_same(warm, rig.run(ask(turn)))


def test_a_turn_with_another_tail_resumes_at_the_end_of_the_history(rig):
    salt, system, history = fresh_salt(), prompt_of(70), prompt_of(90)
    rig.run(ask(system + history + prompt_of(45), salt, checkpoints=[70, 160]))
    assert rig.parked() == [
        (70, "checkpoint"),
        (160, "history_end"),
        (204, "prompt_end"),
        (210, "answer_end"),
    ]
    for turn, cached in ((system + history + prompt_of(20), 160), (system + prompt_of(20), 70)):
        warm = rig.run(ask(turn, salt))
        assert warm.cached == cached
        assert_same(warm, rig.run(ask(turn)))


def test_the_interval_keeps_a_state_inside_an_answer(rig):
    salt, prompt = fresh_salt(), prompt_of(1495)
    answer = rig.run(ask(prompt, salt, max_tokens=12))
    warm = rig.run(ask(prompt + answer.tokens[:8], salt, max_tokens=4))
    assert warm.cached == 1500
    assert warm.tokens == answer.tokens[8:]
    assert warm.logprobs == pytest.approx(answer.logprobs[8:], abs=1e-4)


def test_the_same_prompt_of_a_block_and_one_token_gives_three_equal_answers(rig):
    salt, prompt = fresh_salt(), prompt_of(rig.block_size() + 1)
    first, *others = (rig.run(ask(prompt, salt)) for _ in range(3))
    for again in others:
        assert again.cached == len(prompt) - 1
        assert_same(again, first)


def test_no_state_is_claimed_at_block_edges_that_one_step_passed_over(rig):
    salt, size = fresh_salt(), rig.block_size()
    prompt = prompt_of(3 * size + 5)
    rig.run(ask(prompt, salt, max_tokens=1))
    assert [length for length, _ in rig.parked()] == [len(prompt) - 1, len(prompt)]
    for num_blocks in (3, 2, 1):
        turn = prompt[: num_blocks * size] + prompt_of(3)
        shared = rig.run(ask(turn, salt))
        assert (shared.cached, shared.miss) == (0, "no_state")
        turn[-3] ^= 1
        resumed = rig.run(ask(turn, salt))
        assert resumed.cached == num_blocks * size
    assert_same(resumed, rig.run(ask(turn)))


@pytest.mark.parametrize("offset", [-65, -1, 0, 1, 63])
def test_a_shared_prefix_is_reused_from_its_third_use_wherever_it_ends(rig, offset):
    salt, prefix = fresh_salt(), prompt_of(rig.block_size() + offset)
    turns = [[*prefix, 200 + use, *prompt_of(70, use)] for use in range(3)]
    third = [rig.run(ask(turn, salt, max_tokens=3)) for turn in turns][2]
    assert len(prefix) - 64 < third.cached <= len(prefix)
    assert_same(third, rig.run(ask(turns[2], max_tokens=3)))


def test_a_prefix_a_little_longer_than_a_checkpoint_is_reused_to_within_64_tokens(rig):
    salt, prefix = fresh_salt(), prompt_of(190)
    turns = [[*prefix, 200 + use, *prompt_of(70, use)] for use in range(3)]
    third = [rig.run(ask(turn, salt, checkpoints=[100], max_tokens=1)) for turn in turns][2]
    assert third.cached == 128


def test_a_miss_says_why(rig):
    salt, prompt = fresh_salt(), prompt_of(40)
    assert rig.run(ask(prompt, salt)).miss == "new_tokens"
    assert rig.run(ask(prompt, salt, prompt_logprobs=0)).miss == "uncacheable"
    rig.evict_all()
    assert rig.run(ask(prompt, salt)).miss == "evicted"


def test_a_partly_filled_page_on_a_block_that_held_nan_matches(rig):
    salt, prompt = fresh_salt(), prompt_of(100)
    cold = rig.run(ask([*prompt, 50, 51]))
    rig.evict_all()
    rig.fill_with_nan()
    rig.run(ask(prompt, salt, max_tokens=1))
    assert_same(rig.run(ask([*prompt, 50, 51], salt)), cold)


def test_64_short_requests_on_a_tiny_cache_all_match(rig):
    salt, prompts = fresh_salt(), [prompt_of(10 + 3 * seed, seed) for seed in range(8)]
    cold = rig.run(*(ask(prompt, max_tokens=4) for prompt in prompts))
    rig.evict_all()
    rig.shrink_to(40)
    chosen, results = [index // 8 % 4 * 2 + index % 2 for index in range(64)], []
    for first in range(0, 64, 4):
        batch = (ask(prompts[index], salt, max_tokens=4) for index in chosen[first : first + 4])
        results += rig.run(*batch, settle=False)
    for index, result in zip(chosen, results, strict=True):
        assert_same(result, cold[index])
    assert any(result.cached for result in results)
    assert any(result.miss == "evicted" for result in results)


def test_two_prompts_that_together_just_fill_the_cache_both_finish(rig):
    prompts = [prompt_of(rig.block_size() - 2, seed) for seed in range(2)]
    cold = rig.run(*map(ask, prompts))
    rig.evict_all()
    rig.shrink_to(9)  # each needs four blocks, and then more as it crosses into its second page
    for result, expected in zip(rig.run(*map(ask, prompts)), cold, strict=True):
        assert_same(result, expected)

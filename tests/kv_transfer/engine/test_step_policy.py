"""vLLM's real scheduler carries out what the step policy grants."""

import pytest

from cluster_api.state_writes import FLASH_KDA_STATES
from kv_transfer.scheduler.retention import Reason
from tests.support.answers import assert_same, fresh_salt, prompt_of
from tests.support.rig import ask, writing_states

pytestmark = pytest.mark.engine


def run_watched(rig, submits, rungs=(), reason=Reason.INTERVAL):
    """The results, the tokens of each request in each step, and the number of preemptions."""
    steps, schedule = [], rig.scheduler.schedule

    def watch(*arguments):
        output = schedule(*arguments)
        steps.append([output.num_scheduled_tokens.get(one.attempt_id, 0) for one in submits])
        return output

    rig.scheduler.schedule = watch
    try:
        for submit in submits:
            rig.start(submit)
            rig.states[submit.attempt_id].rungs = dict.fromkeys(rungs, reason)
        requests = list(rig.scheduler.requests.values())
        results = [rig.finish(submit) for submit in submits]
    finally:
        rig.scheduler.schedule = schedule
    rig.settle()
    return results, steps, sum(request.num_preemptions for request in requests)


def test_the_shortest_prompts_fill_a_step_and_the_longest_waits(rig):
    submits = [ask(prompt_of(length), max_tokens=1) for length in (1400, 1200, 900, 101)]
    _, steps, _ = rig.call(run_watched, submits)
    assert steps[0] == [0, 1047, 900, 101]


def test_prompts_that_do_not_fit_together_take_turns_and_none_is_preempted(rig):
    prompts = [prompt_of(rig.block_size() + 40, seed) for seed in range(3)]
    expected = rig.run(ask(prompts[2]))
    rig.evict_all()
    rig.shrink_to(15)
    results, _, num_preemptions = rig.call(run_watched, list(map(ask, prompts)))
    assert num_preemptions == 0
    assert_same(results[2], expected)


def test_a_loose_rung_costs_no_pass_and_outlasts_its_turn(rig):
    salt, history = fresh_salt(), prompt_of(100)
    for turn in range(3):
        history = history + prompt_of(40, turn)
        (result,), steps, _ = rig.call(run_watched, [ask(history, salt)], [160])
        assert sum(count > 1 for (count,) in steps) == 1
        history = history + result.tokens
    assert [length for length, reason in rig.parked() if reason == "interval"] == [145]


def run_with_one_state_a_pass(rig, submits, preamble):
    with writing_states(rig, FLASH_KDA_STATES):
        return run_watched(rig, submits, preamble, Reason.PREAMBLE)


def test_a_rewritten_history_resumes_at_either_end_of_its_preamble(rig):
    salt, history = fresh_salt(), prompt_of(1400)
    submits = [ask(history, salt), ask(prompt_of(1000, 2), max_tokens=1)]  # more than one step
    _, steps, _ = rig.call(run_with_one_state_a_pass, submits, [96, 256])
    assert [count for count, _ in steps if count > 1] == [256, 1144]
    for num_kept, num_resumed in ((120, 96), (300, 256)):
        rewritten = history[:num_kept] + prompt_of(20, 1)
        result = rig.run(ask(rewritten, salt))
        assert result.cached == num_resumed
        assert_same(result, rig.run(ask(rewritten, fresh_salt())))


def test_a_waiting_turn_keeps_its_snapshot_while_urgent_prompts_fill_the_cache(rig):
    salt, prompt = fresh_salt(), prompt_of(100)
    turn = prompt + rig.run(ask(prompt, salt)).tokens + prompt_of(20)
    rig.shrink_to(19)
    urgent = [ask(prompt_of(200, seed), max_tokens=1) for seed in range(1, 9)]
    for submit in urgent:
        submit.request.priority = -1
    *_, resumed = rig.run(*urgent, ask(turn, salt))
    assert resumed.cached == 105

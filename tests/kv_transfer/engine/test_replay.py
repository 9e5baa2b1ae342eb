"""With speculation, a finished answer is computed again so that the next turn finds its state."""

import pytest

from tests.support.answers import assert_same, fresh_salt, prompt_of
from tests.support.rig import ask

pytestmark = pytest.mark.engine


@pytest.fixture(autouse=True)
def speculation(rig):
    rig.pretend_to_speculate()


def test_the_next_turn_resumes_at_the_end_of_a_replayed_answer(rig):
    salt, prompt = fresh_salt(), prompt_of(80)
    history = prompt + rig.run(ask(prompt, salt, max_tokens=20), settle=False).tokens
    assert rig.parked() == [(79, "prompt_end")]
    rig.settle()
    assert rig.parked() == [(79, "prompt_end"), (99, "answer_end")]
    warm = rig.run(ask([*history, 40, 41], salt))
    assert warm.cached == 99
    assert_same(warm, rig.run(ask([*history, 40, 41])))


@pytest.mark.parametrize("num_steps", [0, 1])
def test_a_turn_that_comes_before_the_replay_has_ended_overtakes_it(rig, num_steps):
    salt, prompt = fresh_salt(), prompt_of(80)
    history = prompt + rig.run(ask(prompt, salt, max_tokens=20), settle=False).tokens
    for _ in range(num_steps):
        rig.step()
    warm = rig.run(ask([*history, 40, 41], salt))
    assert warm.cached == (99 if num_steps else 79)
    assert ((99, "answer_end") in rig.parked()) == bool(num_steps)
    assert_same(warm, rig.run(ask([*history, 40, 41])))


def test_a_replay_runs_beside_a_stream_without_changing_it(rig):
    short, long = ask(prompt_of(30), max_tokens=4), ask(prompt_of(50), max_tokens=20)
    _, stream = rig.run(short, long, settle=False)
    assert (33, "answer_end") in rig.parked()
    assert_same(stream, rig.run(ask(prompt_of(50), max_tokens=20)))


def test_a_prompt_whose_state_has_gone_is_not_replayed(rig):
    rig.run(ask(prompt_of(80)), settle=False)
    rig.evict_all()
    rig.settle()
    assert rig.parked() == []


def test_a_one_token_prompt_is_not_padded_with_drafts(rig):
    assert rig.first_chunk(ask([65]), num_offered_tokens=4) == 1

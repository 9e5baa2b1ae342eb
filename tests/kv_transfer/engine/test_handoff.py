"""A damaged handoff is computed again; with nothing to notice the damage, parity fails."""

import pytest

from tests.support.answers import assert_same, prompt_of
from tests.support.rig import ask

pytestmark = pytest.mark.engine

DAMAGE = ["recurrent", "conv", "page", "swapped"]


@pytest.fixture(scope="module")
def case(shared_rig):
    shared_rig.reset()
    prompt = prompt_of(shared_rig.block_size() + 30)
    return prompt, shared_rig.run(ask(prompt))


@pytest.mark.parametrize("fault", [None, "nan"])
def test_a_sound_handoff_matches_whatever_its_new_blocks_held(rig, case, fault):
    prompt, cold = case
    result = rig.handoff(prompt, fault)
    assert (result.cached, result.source) == (len(prompt) - 1, "PEER")
    assert_same(result, cold)


@pytest.mark.parametrize("num_held_rows", [100, 1 << 20])
def test_rows_that_the_receiver_has_lost_since_the_plan_are_pulled_too(rig, case, num_held_rows):
    prompt, cold = case
    result = rig.handoff(prompt, "nan", True, num_held_rows)
    assert (result.cached, result.source) == (len(prompt) - 1, "PEER")
    assert_same(result, cold)


@pytest.mark.parametrize("fault", [*DAMAGE, "dropped"])
def test_a_damaged_handoff_is_computed_again(rig, case, fault):
    prompt, cold = case
    result = rig.handoff(prompt, fault)
    assert (result.cached, result.miss) == (0, "pull_failed")
    assert_same(result, cold)


@pytest.mark.parametrize("fault", DAMAGE)
def test_damage_that_the_checksums_do_not_see_fails_the_parity_test(rig, case, fault):
    prompt, cold = case
    result = rig.handoff(prompt, fault, is_guarded=False)
    assert result.cached == len(prompt) - 1
    with pytest.raises(AssertionError):
        assert_same(result, cold)


def test_a_handoff_to_an_engine_that_trusts_no_end_state_matches(rig, case):
    prompt, cold = case
    rig.pretend_to_speculate()
    assert_same(rig.handoff(prompt), cold)


def test_a_seal_that_is_answered_a_step_late_does_not_stop_the_engine(rig, case):
    prompt, cold = case
    result = rig.handoff_with_late_answers(prompt)
    assert result.source == "PEER"
    assert_same(result, cold)


def handoff_with_a_fault_in(rig, prompt, place):
    from kv_transfer.mooncake.transport import MooncakeTransport
    from kv_transfer.worker.pull import PeerPull

    def fail(*arguments):
        raise RuntimeError("a fault that nothing expects")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr({"run": PeerPull, "read": MooncakeTransport}[place], place, fail)
        return rig.handoff(prompt)


@pytest.mark.parametrize("place", ["run", "read"])
def test_an_exception_in_a_pulls_thread_or_its_lane_fails_the_pull(rig, case, place):
    prompt, cold = case
    result = rig.call(handoff_with_a_fault_in, prompt, place)
    assert (result.cached, result.miss) == (0, "pull_failed")
    assert_same(result, cold)

"""What the cache gives up comes back from the host tier, and equals a cold run."""

import pytest

from cluster_api.proto.generation_pb2 import Reuse
from kv_transfer.kinds import ROWS, STATE
from tests.support.answers import assert_same, fresh_salt, prompt_of
from tests.support.rig import ask, key_of

pytestmark = pytest.mark.engine


@pytest.fixture
def rig(rig):
    rig.use_host_tier()
    return rig


def copied(rig, kind):
    return rig.metric("baton_worker_host_copied_bytes_total", kind=kind)


def next_turn(rig, salt, length=700):
    prompt = prompt_of(length)
    return prompt + rig.run(ask(prompt, salt)).tokens + prompt_of(20)


def test_a_reloaded_session_is_exact_and_only_its_new_rows_are_saved(rig):
    salt, before = fresh_salt(), copied(rig, "save")
    turn = next_turn(rig, salt, 1400)
    first = copied(rig, "save")
    rig.evict_parked()
    rig.fill_with_nan()
    warm = rig.run(ask(turn, salt))
    assert (warm.cached, warm.source) == (1405, "LOCAL")
    assert 0 < copied(rig, "save") - first < first - before
    assert_same(warm, rig.run(ask(turn)))


def damage(rig, is_state):
    tier = rig.worker.host_copier.host.as_cache()
    index = tier.layout.by_kind[STATE if is_state else ROWS][-1]
    for snapshot in rig.snapshots.host.cache:
        (slot,) = rig.snapshots.host.slots.slots_of[snapshot.blocks[tier.groups[index]][0]]
        tier.views[index][slot, 0, :8] = 77


@pytest.mark.parametrize("is_state", [False, True])
def test_a_damaged_host_copy_is_a_miss(rig, is_state):
    salt = fresh_salt()
    turn = next_turn(rig, salt, 300)
    rig.evict_parked()
    rig.call(damage, is_state)
    again = rig.run(ask(turn, salt))
    assert again.cached == 0
    assert_same(again, rig.run(ask(turn)))


def offer_from_tier(rig, turn, salt, num_tokens, num_held_rows=0):
    assert rig.snapshots.offer_parked(fresh_salt(), key_of(turn[:num_tokens], salt), num_held_rows)
    (offer,) = rig.step_until(rig.snapshots.take_offers)
    return offer


def pull_offer(rig, turn, salt, offer):
    """As a peer would, which has nothing in either tier."""
    snapshots, submit = rig.snapshots, ask(turn, salt)
    submit.attempt_id = offer.lease_id
    submit.pull.num_tokens, submit.pull.source = offer.num_tokens, Reuse.PEER
    rig.evict_parked()
    snapshots.host.is_used = False
    rig.start(submit)
    rig.hand_over(offer)
    result = rig.finish(submit)
    snapshots.end_lease(offer.lease_id)
    rig.settle()
    snapshots.host.is_used = True
    assert snapshots.host.slots.num_unpinned == snapshots.host.slots.num_slots
    return result


def test_a_peer_reads_the_tier_itself_and_a_second_has_the_snapshot_reloaded(rig):
    salt = fresh_salt()
    turn = next_turn(rig, salt, 900)
    cold = rig.run(ask(turn))
    for is_reloaded in (False, True):
        rig.evict_parked()
        rig.fill_with_nan()
        offer = rig.call(offer_from_tier, turn, salt, 905)
        assert bool(rig.parked()) == is_reloaded
        pulled = rig.call(pull_offer, turn, salt, offer)
        assert (pulled.cached, pulled.source) == (905, "PEER")
        assert_same(pulled, cold)


@pytest.mark.parametrize("is_state", [False, True])
def test_a_damaged_host_copy_fails_one_peers_pull_and_is_then_dropped(rig, is_state):
    salt = fresh_salt()
    turn = next_turn(rig, salt, 300)
    rig.evict_parked()
    rig.call(damage, is_state)
    pulled = rig.call(pull_offer, turn, salt, rig.call(offer_from_tier, turn, salt, 305))
    assert (pulled.cached, pulled.miss) == (0, "pull_failed")
    assert_same(pulled, rig.run(ask(turn)))
    rig.evict_parked()
    assert rig.call(offer_from_tier, turn, salt, 305).error == "the snapshot was evicted"


def purge_during_reload(rig, submit):
    rig.start(submit)
    rig.step_until(lambda: rig.snapshots.host.is_busy)
    rig.snapshots.distrust("rig")
    return rig.finish(submit)


def test_a_distrusted_worker_keeps_nothing_that_it_was_reloading(rig):
    salt = fresh_salt()
    turn = next_turn(rig, salt, 100)
    rig.evict_parked()
    assert rig.call(purge_during_reload, ask(turn, salt)).cached == 0


def test_sessions_that_outgrow_the_cache_all_resume_together(rig):
    rig.shrink_to(24)
    salts = [fresh_salt() for _ in range(6)]
    turns = [next_turn(rig, salt, 200) for salt in salts]
    before = copied(rig, "reload")
    results = rig.run(*map(ask, turns, salts))
    assert [result.cached for result in results] == [205] * 6
    assert copied(rig, "reload") > before
    cold = rig.run(ask(turns[0]))
    for result in results:
        assert_same(result, cold)


def reloads_of_a_far_off_handoff(rig, submit):
    rig.start(submit)
    for _ in range(3):
        rig.step()
        rig.step_until(lambda: not rig.snapshots.host.is_busy)
        rig.evict_parked()
    rig.engine.abort(submit.attempt_id)
    rig.settle()
    return rig.states[submit.attempt_id].num_reloads


def test_a_handoff_that_is_far_off_has_its_rows_reloaded_only_once(rig):
    salt = fresh_salt()
    submit = ask(next_turn(rig, salt, 900) + prompt_of(500), salt)
    submit.pull.num_tokens, submit.pull.source = 1400, Reuse.PEER
    rig.evict_parked()
    assert rig.call(reloads_of_a_far_off_handoff, submit) == 1


def evict_after_each_reload(rig, submit, num_times):
    rig.start(submit)
    for _ in range(num_times):
        rig.step_until(lambda: rig.snapshots.host.is_busy)
        rig.step_until(lambda: not rig.snapshots.host.is_busy)
        rig.evict_parked()
    return rig.finish(submit)


def test_a_turn_resumes_however_often_others_evict_what_it_has_reloaded(rig):
    salt = fresh_salt()
    turn = next_turn(rig, salt, 300)
    rig.evict_parked()
    assert rig.call(evict_after_each_reload, ask(turn, salt), 5).cached == 305


def test_a_peer_that_turns_out_to_hold_fewer_rows_gets_the_earlier_ones_from_the_tier(rig):
    salt = fresh_salt()
    turn = next_turn(rig, salt, 900)
    rig.evict_parked()
    offer = rig.call(offer_from_tier, turn, salt, 905, 640)
    assert (offer.first_row, offer.end_row) == (640, 905) and not rig.parked()
    pulled = rig.call(pull_offer, turn, salt, offer)
    assert (pulled.cached, pulled.source) == (905, "PEER")
    assert_same(pulled, rig.run(ask(turn)))


def count_parked_blocks(rig):
    return rig.scheduler.tables.num_parked_blocks


@pytest.mark.parametrize("is_pulled", [False, True])
def test_a_prompt_that_takes_most_of_the_cache_at_once_loses_no_session(rig, is_pulled):
    rig.reset()  # so that nothing is saved as it is parked, as when the tier is full
    salts = [fresh_salt() for _ in range(4)]
    turns = [next_turn(rig, salt, 200) for salt in salts]
    rig.shrink_to(rig.call(count_parked_blocks))
    rig.use_host_tier()
    prompt = prompt_of(2000)
    rig.run(ask(prompt, from_pool=1999 * is_pulled))
    assert [rig.run(ask(*each)).cached for each in zip(turns, salts, strict=True)] == [205] * 4

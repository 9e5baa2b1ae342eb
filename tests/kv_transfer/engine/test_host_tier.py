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


def pull_from_tier(rig, turn, salt, num_tokens):
    submit = ask(turn, salt)
    submit.pull.num_tokens, submit.pull.source = num_tokens, Reuse.PEER
    assert rig.snapshots.offer_parked(submit.attempt_id, key_of(turn[:num_tokens], salt))
    (offer,) = rig.step_until(rig.snapshots.take_offers)
    rig.evict_all()
    rig.start(submit)
    rig.snapshots.add_peer_offer(offer)
    result = rig.finish(submit)
    rig.snapshots.end_lease(submit.attempt_id)
    rig.settle()
    return result


def test_a_peer_pulls_what_only_the_tier_holds(rig):
    salt = fresh_salt()
    turn = next_turn(rig, salt, 300)
    rig.evict_parked()
    pulled = rig.call(pull_from_tier, turn, salt, 305)
    assert (pulled.cached, pulled.source) == (305, "PEER")
    assert_same(pulled, rig.run(ask(turn)))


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

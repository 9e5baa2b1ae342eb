import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster_api.state_writes import ANY_STATES, FLASH_KDA_STATES, WriteAbility
from kv_transfer.scheduler.chunks import chunk_end, states_inside
from kv_transfer.scheduler.retention import Reason, plan_cuts
from tests.support.fake_engine import FakeEngine

abilities = st.sampled_from([ANY_STATES, FLASH_KDA_STATES])
cut_sets = st.dictionaries(st.integers(1, 999), st.sampled_from(Reason), max_size=6)


@given(cut_sets, st.integers(0, 999), abilities)
def test_no_state_adds_a_pass_to_the_chunk_that_gives_the_first_token(cuts, start, ability):
    chunk = range(start, 1000)
    assert chunk_end(cuts, chunk, 1000, ability) == 1000
    written = states_inside(cuts, chunk, ability)
    assert len(written) == min(ability.max_states, sum(cut > start for cut in cuts))
    assert all(at in chunk and (at - start) % ability.alignment == 0 for at in written)


def test_a_kernel_that_writes_nothing_stops_at_every_cut():
    assert chunk_end({40: Reason.HISTORY_END}, range(100), 100, WriteAbility()) == 40


def test_the_one_state_of_a_chat_turn_lies_just_before_the_end_of_its_history():
    cuts = plan_cuts(40_700, [15_000, 40_650], 0)
    assert states_inside(cuts, range(40_003, 40_700), FLASH_KDA_STATES) == {
        40_643: Reason.HISTORY_END
    }


@pytest.mark.parametrize(("start", "kept"), [(20_000, 20_144), (15_168, 19_840), (3968, 19_136)])
def test_a_token_id_prompt_keeps_a_state_further_from_its_end_the_more_it_computes(start, kept):
    cuts = plan_cuts(20_225, [], 0, near_end_min_tokens=8192)
    assert states_inside(cuts, range(start, 20_225), FLASH_KDA_STATES) == {kept: Reason.NEAR_END}
    assert states_inside(cuts, range(start, 20_225), ANY_STATES)[20_160] == Reason.NEAR_END


def test_a_long_prompt_stops_at_a_shared_prefix_only_if_the_kernel_cannot_write_it():
    def end(cut):
        return chunk_end({cut: Reason.SHARED_PREFIX}, range(16_384), 50_000, FLASH_KDA_STATES)

    assert (end(15_040), end(15_041)) == (16_384, 15_041)


def test_drafts_never_pass_the_end_of_a_replay():
    assert chunk_end({100: Reason.ANSWER_END}, range(99, 107), 100, ANY_STATES) == 100


def test_the_manager_parks_the_very_blocks_that_it_has_the_model_write():
    engine = FakeEngine(write_ability=FLASH_KDA_STATES)
    request = engine.add("a", list(range(200)), cuts=plan_cuts(200, [150], 0))
    assert engine.compute(request) == [200]
    (write,), (snapshot,) = engine.snapshots.take_rank_jobs().state_writes, engine.snapshots.cache
    assert write.offset == snapshot.num_tokens == 144
    assert snapshot.blocks[1] == [write.targets[1]] != [write.sources[1]]

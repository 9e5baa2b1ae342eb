import math

import pytest

from cluster_api.keys import PrefixKeys, pack_tokens
from cluster_api.proto.generation_pb2 import Reuse
from cluster_api.proto.worker_pb2 import Pull, PullResult
from cluster_api.state_writes import WriteAbility
from kv_transfer.scheduler.retention import Reason
from tests.support.fake_engine import FakeEngine

PROMPT = list(range(300))
KEYS = PrefixKeys(pack_tokens([*PROMPT, 1, 2, 3]))


@pytest.fixture
def engine():
    return FakeEngine()


def run_turn(engine, **state):
    request = engine.add("first", PROMPT, **state)
    chunks = engine.compute(request)
    engine.answer(request, [1, 2, 3])
    return chunks


def test_a_turn_parks_at_its_cuts_and_its_end_and_the_next_resumes_there(engine):
    assert run_turn(engine, cuts={70: Reason.CHECKPOINT}) == [70, 230]
    assert engine.parked() == [(70, "checkpoint"), (302, "answer_end")]
    request = engine.add("next", [*PROMPT, 1, 2, 3, 4, 5])
    assert engine.snapshots.foresee_start(request, 304).num_tokens == 302
    assert engine.compute(request) == [3]
    assert engine.snapshots.states["next"].reuse.source == Reuse.LOCAL
    assert list(engine.snapshots.states) == ["next"]


@pytest.mark.parametrize("flaw", ["failed", "nan", "probe", "speculation", "unstarted"])
def test_a_state_that_may_not_be_exact_is_never_parked(flaw):
    engine = FakeEngine(is_speculating=flaw == "speculation")
    request = engine.add("a", PROMPT, is_probe=flaw == "probe")
    if flaw != "unstarted":
        engine.compute(request)
    request.num_nans_in_logits = flaw == "nan"
    engine.answer(request, [1, 2], has_failed=flaw == "failed")
    assert (engine.parked(), engine.snapshots.states) == ([], {})


def test_a_cut_is_skipped_when_there_is_no_block_to_copy_its_state_to(engine):
    engine.tables.has_room = False
    run_turn(engine, cuts={70: Reason.CHECKPOINT})
    assert engine.parked() == [(302, "answer_end")]


def test_a_request_that_an_idle_cache_keeps_turning_away_starts_cold(engine):
    run_turn(engine)
    engine.tables.num_used_blocks = 0
    request = engine.add("next", [*PROMPT, 1, 2, 3, 4])
    hits = [engine.snapshots.look_up(request, 303) for _ in range(4)]
    assert [bool(hit) for hit in hits] == [True, True, True, False]


@pytest.mark.parametrize("is_released", [True, False])
def test_an_offered_snapshot_is_pinned_until_its_lease_ends(engine, is_released):
    run_turn(engine)
    snapshots = engine.snapshots
    assert not snapshots.offer_parked("lease", b"another key")
    assert snapshots.offer_parked("lease", KEYS.at(302))
    assert snapshots.has_rank_work
    assert [offer.num_tokens for offer in engine.seal()] == [302]
    assert snapshots.measure_load(0, 0).leased_bytes == 10 * len(engine.tables.pinned()) == 40
    snapshots.end_lease("lease") if is_released else snapshots.expire_leases(math.inf)
    assert not engine.tables.pinned()


def test_keep_adds_a_cut_only_ahead_of_a_request_with_that_prefix(engine):
    request = engine.add("a", PROMPT)
    assert not engine.snapshots.keep(b"another key", 128)
    assert engine.snapshots.keep(KEYS.at(128), 128)
    assert engine.compute(request) == [128, 172]
    assert not engine.snapshots.keep(KEYS.at(192), 192)


@pytest.mark.parametrize("source", [Reuse.PEER, Reuse.POOL])
def test_a_pull_that_cannot_happen_gives_one_result_and_keeps_no_pin(engine, source):
    engine.add("a", PROMPT, pull=Pull(num_tokens=299, source=source))
    engine.abort("a")
    (result,) = engine.snapshots.take_pull_results()
    wanted = (PullResult.FAILED, "no pool") if source == Reuse.POOL else (PullResult.UNNEEDED, "")
    assert (result.outcome, result.error) == wanted
    assert not engine.tables.pinned()


def test_only_distrust_of_this_worker_empties_its_cache_and_routers_hear_of_it(engine):
    run_turn(engine)
    engine.snapshots.distrust("another")
    assert engine.snapshots.take_changes().stored == engine.snapshots.list_parked() != []
    engine.snapshots.distrust("me")
    assert engine.snapshots.take_changes().evicted == [KEYS.at(302)]


def test_the_load_counts_only_tokens_that_no_pull_brings(engine):
    engine.add("cold", PROMPT)
    engine.add("pulling", PROMPT, pull=Pull(num_tokens=290, source=Reuse.PEER))
    assert engine.snapshots.measure_load(0, 2).num_pending_prefill_tokens == 310


@pytest.mark.parametrize("max_states, kept", [(1, [(128, "interval")]), (0, [])])
def test_a_rung_in_the_first_chunk_is_written_inside_its_pass_or_not_at_all(max_states, kept):
    engine = FakeEngine(write_ability=WriteAbility(max_states, 16))
    rungs = dict.fromkeys([64, 128], Reason.INTERVAL)
    assert engine.compute(engine.add("a", PROMPT, rungs=rungs)) == [300]
    assert engine.parked() == kept

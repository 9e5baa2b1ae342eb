from types import SimpleNamespace

import pytest

from cluster_api.keys import PrefixKeys, pack_tokens
from cluster_api.proto.generation_pb2 import Reuse
from cluster_api.proto.snapshot_pb2 import Offer
from cluster_api.proto.worker_pb2 import Export, Pull, PullResult
from kv_transfer.messages import WITHDRAWN, PullReport, RankResults
from kv_transfer.scheduler.cache import Match
from kv_transfer.scheduler.pulls import PullTracker
from kv_transfer.scheduler.request_state import RequestSnapshotState
from tests.support.pool_rank import small_layout
from tests.support.tables import Tables

HELD = SimpleNamespace(num_tokens=200, blocks=([1, 2], [3]))


def expecting(source=Reuse.PEER):
    """A pull of 300 tokens on two ranks, with pages of 128."""
    tables, pool_reads = Tables(), []
    imports = PullTracker(
        tables, small_layout(), 128, 2, lambda key, result: pool_reads.append(key)
    )
    turn = RequestSnapshotState(
        PrefixKeys(pack_tokens([7] * 400)), pull=Pull(num_tokens=300, source=source)
    )
    imports.expect("a", turn)
    return SimpleNamespace(imports=imports, tables=tables, turn=turn, pool_reads=pool_reads)


def run(case):
    case.imports.plan("a", Match(HELD, HELD, 200), can_pull=True)
    case.imports.start("a")
    (job,), _ = case.imports.take_jobs()
    return job


def answer(imports, error=""):
    imports.on_rank_results([RankResults(pulls=[PullReport("a", error, 10, 0.1)])])


def test_whole_pages_are_shared_the_held_rest_is_copied_and_only_the_remainder_is_pulled():
    case = expecting()
    assert run(case).copied == range(128, 192)
    assert case.tables.pinned() == {2}


@pytest.mark.parametrize("length, can_pull", [(300, True), (350, True), (200, False)])
def test_a_pull_that_adds_nothing_ends_at_once(length, can_pull):
    case, held = expecting(), SimpleNamespace(num_tokens=length, blocks=HELD.blocks)
    assert case.imports.plan("a", Match(held, held, length), can_pull) is None
    assert [result.outcome for result in case.imports.take_results()] == [PullResult.UNNEEDED]


def test_a_plan_that_finds_no_memory_keeps_no_pin():
    case = expecting()
    case.imports.plan("a", Match(HELD, HELD, 200), can_pull=True)
    assert case.imports.take_jobs() == ([], [])
    assert not case.tables.pinned()


def test_an_early_offer_waits_for_its_pull_to_start():
    case, offer = expecting(), Offer(lease_id="a", num_tokens=300)
    case.imports.add_offer(offer)
    assert case.imports.take_jobs() == ([], [])
    case.imports.plan("a", Match(), can_pull=True)
    case.imports.start("a")
    assert case.imports.take_jobs()[1] == [offer]


def test_a_withdrawn_pull_keeps_its_pins_until_every_rank_has_stopped():
    case = expecting()
    run(case)
    case.imports.withdraw("a")
    answer(case.imports, WITHDRAWN)
    assert (case.imports.take_results(), case.tables.pinned()) == ([], {2})
    answer(case.imports, WITHDRAWN)
    assert len(case.imports.take_results()) == 1
    assert not case.tables.pinned()


@pytest.mark.parametrize(
    ("errors", "outcome", "error"),
    [
        ((WITHDRAWN, WITHDRAWN), PullResult.UNNEEDED, ""),
        (("", WITHDRAWN), PullResult.UNNEEDED, ""),
        ((WITHDRAWN, "a peer timed out"), PullResult.FAILED, "a peer timed out"),
    ],
)
def test_a_withdrawn_pull_has_failed_only_if_a_rank_says_so(errors, outcome, error):
    case = expecting()
    run(case)
    case.imports.withdraw("a")
    for each in errors:
        answer(case.imports, each)
    (result,) = case.imports.take_results()
    assert (result.outcome, result.error) == (outcome, error)


@pytest.mark.parametrize("source, reason", [(Reuse.PEER, "pull_failed"), (Reuse.POOL, "pool_miss")])
def test_one_failed_rank_fails_the_pull_and_it_is_not_tried_again(source, reason):
    case = expecting(source)
    assert bool(run(case).chain) == (source == Reuse.POOL)
    answer(case.imports, "lost")
    answer(case.imports)
    assert [result.outcome for result in case.imports.take_results()] == [PullResult.FAILED]
    assert case.imports.plan("a", Match(), can_pull=True) is None
    case.turn.note_lookup(Match(), 0, is_cacheable=True)
    assert (case.turn.reuse.miss_reason, case.turn.reuse.source) == (reason, Reuse.NONE)
    assert case.pool_reads == [case.turn.keys.at(300)] * (source == Reuse.POOL)


def test_a_finished_pull_records_its_source_and_bytes():
    case = expecting(Reuse.POOL)
    run(case)
    for _ in range(2):
        answer(case.imports)
    assert (case.turn.reuse.source, case.turn.reuse.moved_bytes) == (Reuse.POOL, 20)
    (result,) = case.imports.take_results()
    assert result.snapshot_bytes == 2 * 32 + (300 - 192) * 24


@pytest.mark.parametrize("reply", [Offer(first_row=192, end_row=256), Offer(error="gone")])
def test_offers_that_begin_beyond_the_held_rows_wait_for_the_rows_between(reply):
    case, last = expecting(), Offer(lease_id="a", first_row=256, end_row=300)
    run(case)
    case.imports.add_offer(last)
    assert case.imports.take_jobs() == case.imports.take_jobs() == ([], [])
    assert case.imports.take_wanted_rows() == [Export(lease_id="a", num_held_rows=192)]
    reply.lease_id = "a"
    case.imports.add_offer(reply)
    assert case.imports.take_jobs() == ([], [reply, last])

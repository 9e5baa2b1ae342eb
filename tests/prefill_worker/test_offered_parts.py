from kv_transfer.scheduler.retention import Reason
from prefill_worker.handoff import PrefillRole
from tests.support.fake_engine import FakeEngine


def prefilling():
    engine, cuts = FakeEngine(), dict.fromkeys([30, 150], Reason.CHECKPOINT)
    engine.snapshots.add_observer(PrefillRole(engine))
    return engine, engine.add("a", range(300), cuts=cuts, export_lease_id="lease")


def test_parts_end_at_whole_chunks_and_only_the_last_has_the_state():
    engine, request = prefilling()
    engine.compute(request)
    parts = [(p.first_row, p.end_row, bool(p.groups[1].block_ids)) for p in engine.seal()]
    assert parts == [(0, 128, False), (128, 300, True)]


def test_nothing_is_offered_under_a_lease_that_has_ended():
    engine, request = prefilling()
    engine.snapshots.end_lease("lease")
    engine.compute(request)
    assert (engine.seal(), engine.tables.pinned()) == ([], set())


def test_rows_that_the_decode_worker_holds_are_offered_only_if_it_asks():
    engine, request = prefilling()
    engine.snapshots.states["a"].next_offered_row = 192
    engine.compute(request)
    assert [(part.first_row, part.end_row) for part in engine.seal()] == [(192, 300)]
    engine.snapshots.offers.offer_earlier("lease", 64)
    assert [(part.first_row, part.end_row) for part in engine.seal()] == [(64, 192)]
    engine.snapshots.end_lease("lease")
    engine.snapshots.offers.offer_earlier("lease", 0)
    assert [bool(part.error) for part in engine.seal()] == [True]

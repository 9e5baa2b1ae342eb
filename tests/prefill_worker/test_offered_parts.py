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

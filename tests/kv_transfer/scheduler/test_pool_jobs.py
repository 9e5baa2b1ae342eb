from types import SimpleNamespace

import pytest

from cluster_api.config.pool import PoolConfig
from cluster_api.keys import PrefixKeys, pack_tokens
from kv_transfer.messages import Distrust, PoolReport, RankResults
from kv_transfer.scheduler.cache import SnapshotCache
from kv_transfer.scheduler.pool_jobs import PoolJobScheduler
from kv_transfer.scheduler.retention import Reason
from tests.support.tables import Tables

KEYS = PrefixKeys(pack_tokens(range(1000)))


@pytest.fixture
def case():
    cache, tables = SnapshotCache(lambda _: None, 100), Tables()
    pool = PoolJobScheduler(
        PoolConfig(address="127.0.0.1:1", idle_seconds=2), cache, tables, num_ranks=2, writer=""
    )
    pool.directory.is_up = True

    def park(length, reason=Reason.ANSWER_END, is_extending=False):
        snapshot = cache.park(KEYS, length, ([length], [length + 1]), reason)
        pool.on_parked(snapshot, 8, is_extending)
        return snapshot

    def answer(job, *errors, now=10):
        pool.on_rank_results([RankResults(pool=[PoolReport(job.id, e, 1)]) for e in errors], now)

    def take(now=10):
        return pool.take_jobs(now, lambda _: True)

    return SimpleNamespace(
        pool=pool, cache=cache, tables=tables, park=park, answer=answer, take=take
    )


def test_a_snapshot_is_pinned_and_unannounced_until_every_rank_has_written_it(case):
    snapshot = case.park(100)
    assert not case.tables.pinned()
    (job,) = case.take()
    case.answer(job, "")
    assert (case.tables.pinned(), case.pool.directory.infos()) == ({100, 101}, [])
    case.answer(job, "")
    assert (case.tables.pinned(), case.pool.directory.infos()) == (set(), [snapshot.info()])
    assert not case.pool.is_busy


def test_a_turn_waits_for_its_session_to_idle_and_a_shared_prefix_does_not(case):
    case.park(100, Reason.CHECKPOINT)
    case.park(200)
    assert not case.pool.has_work(8)
    assert [[job.num_tokens for job in case.take(now)] for now in (9, 10)] == [[100], [200]]


def test_a_session_that_extends_its_answers_writes_one_state_a_turn(case):
    reasons = Reason.INTERVAL, Reason.HISTORY_END, Reason.PROMPT_END, Reason.ANSWER_END
    for length, reason in zip((100, 200, 300, 400), reasons, strict=True):
        case.park(length, reason, is_extending=True)
    assert [job.num_tokens for job in case.take()] == [400]


def test_a_flush_writes_at_once_and_answers_first(case):
    case.park(100, Reason.INTERVAL)
    case.park(200)
    case.pool.flush()
    assert [job.num_tokens for job in case.take(0)] == [200, 100]


def test_what_is_short_evicted_superseded_or_just_past_the_history_is_not_written(case):
    case.park(10)
    case.cache.evict(case.park(100))
    case.park(200)
    case.cache.supersede(KEYS, 200)
    case.park(300, Reason.HISTORY_END)
    case.park(340, Reason.PROMPT_END)
    assert [job.num_tokens for job in case.take(11)] == [300]


def test_a_write_waits_while_its_pins_would_crowd_streams(case):
    case.park(100)
    assert case.pool.take_jobs(10, lambda _: False) == []
    assert not case.tables.pinned()
    assert len(case.take(11)) == 1


def test_a_failed_write_is_tried_three_times_and_never_announced(case):
    case.park(100)
    for now in (10, 11, 12):
        (job,) = case.take(now)
        case.answer(job, "", "full", now=now)
    assert not (case.pool.is_busy or case.tables.pinned() or case.pool.directory.entries)


def test_writes_wait_unpinned_for_a_pool_that_is_down_and_hold_up_no_drain(case):
    case.pool.directory.is_up = False
    case.park(100)
    assert not (case.take() or case.pool.is_busy or case.tables.pinned())
    case.pool.directory.is_up = True
    assert len(case.take()) == 1


def test_flushing_again_and_again_comes_to_an_end(case):
    case.cache.park(KEYS, 100, ([1], [2]), Reason.CHECKPOINT)
    for now in range(10, 14):
        case.pool.flush()
        for job in case.take(now):
            case.answer(job, "full", "full", now=now)
    assert not case.pool.is_busy


def test_distrust_is_repeated_until_it_holds(case):
    case.pool.distrust("worker")
    for now in range(10, 20):
        (job,) = case.take(now)
        assert isinstance(job, Distrust)
        case.answer(job, "unavailable" if now < 19 else "", "", now=now)
    assert not case.pool.is_busy

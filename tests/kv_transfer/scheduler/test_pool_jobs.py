from types import SimpleNamespace

import pytest

from cluster_api.config import Config
from cluster_api.config.pool import PoolConfig
from cluster_api.keys import PrefixKeys, pack_tokens
from kv_transfer.layout import Layout
from kv_transfer.messages import Distrust, PoolReport, PoolWrite, RankResults, Remove
from kv_transfer.pool.directory import PoolDirectory
from kv_transfer.pool.names import ObjectNames, PooledSnapshot
from kv_transfer.scheduler.cache import SnapshotCache
from kv_transfer.scheduler.host_tier import HostTier
from kv_transfer.scheduler.interfaces import CacheSpec
from kv_transfer.scheduler.pool_jobs import PoolJobScheduler
from kv_transfer.scheduler.pool_policy import WriteCosts, link_at
from kv_transfer.scheduler.pool_sources import WriteSources
from kv_transfer.scheduler.request_state import RequestSnapshotState
from kv_transfer.scheduler.retention import Reason
from tests.support.tables import Tables

KEYS = PrefixKeys(pack_tokens(range(1000)))
NAMES = ObjectNames("fingerprint", ("r0of1",), ("s0of1",))


@pytest.fixture
def case():
    cache, tables = SnapshotCache(lambda _: None, 100), Tables()
    config = PoolConfig(address="127.0.0.1:1", idle_seconds=2)
    no_tier = HostTier(Config(), CacheSpec(Layout(()), {}, 2, 64, 1, False), cache, tables)
    sources = WriteSources(cache, tables, no_tier)
    pool = PoolJobScheduler(config, sources, PoolDirectory(None), NAMES, WriteCosts(1, 1), 2, "")
    pool.directory.is_up = True

    def park(length, reason=Reason.ANSWER_END, is_extending=False, history=0, keys=KEYS, **more):
        snapshot = cache.park(keys, length, ([length], [length + 1]), reason)
        cuts = {history: Reason.HISTORY_END} if history else {}
        state = RequestSnapshotState(keys, cuts, is_extending=is_extending, **more)
        pool.on_parked(snapshot, 8, state)
        return snapshot

    def answer(job, *errors, now=10):
        pool.on_rank_results([RankResults(pool=[PoolReport(job.id, e, 1)]) for e in errors], now)

    def take(now=10):
        return pool.take_jobs(now, lambda _: True)

    def settle(now=10):
        """Lets every job succeed. Returns the lengths of the entries that the pool then has."""
        while jobs := take(now):
            for job in jobs:
                answer(job, "", "", now=now)
        return sorted(entry.end.num_tokens for entry in pool.directory.entries.values())

    return SimpleNamespace(
        pool=pool, cache=cache, tables=tables, park=park, answer=answer, take=take, settle=settle
    )


def forked_at(length):
    return PrefixKeys(pack_tokens([*range(length), *range(5000, 6000)]))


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
    case.park(100, Reason.CHECKPOINT)
    case.park(200)
    case.pool.flush()
    assert [job.num_tokens for job in case.take(0)] == [200, 100]


def test_a_flush_leaves_out_a_sessions_rungs_but_not_the_last_of_an_unfinished_prompt(case):
    case.park(100, Reason.INTERVAL)
    case.park(200)
    case.park(300, Reason.INTERVAL, keys=forked_at(10))
    case.pool.flush()
    assert case.settle(0) == [200, 300]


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


def test_a_state_is_removed_only_once_its_successor_is_safe(case):
    old = case.park(600, history=550)
    case.settle()
    case.park(800, is_extending=True, history=700)
    (failing,) = case.take()
    case.answer(failing, "", "full")
    assert old.key in case.pool.directory.entries
    (again,) = case.take(11)
    assert isinstance(again, PoolWrite)
    case.answer(again, "", "", now=11)
    (removal,) = case.take(11)
    assert isinstance(removal, Remove)
    # Its marker first, then its label, state and last rows, but not the span that both have.
    found = [name.split("/")[3:5] for name in removal.names]
    label = f"answer.{old.key.hex()}"
    assert found == [["entry", "600"], [label, "550"], ["s0of1", "600"], ["r0of1", "600"]]
    assert removal.names[-1].endswith(KEYS.at(512).hex())


def test_a_shared_prefix_a_branch_point_and_another_session_outlast_a_turn(case):
    case.park(100, Reason.CHECKPOINT)
    branch = case.park(200, history=150)
    case.cache.use(branch)
    case.cache.use(branch)
    case.park(330, is_extending=True, history=310, keys=forked_at(300))
    case.park(400, is_extending=True, history=320)
    assert case.settle() == [100, 200, 330, 400]
    case.park(500, is_extending=True, history=450)
    assert case.settle() == [100, 200, 330, 500]


def test_a_session_that_rewrites_its_answers_keeps_only_the_end_of_its_history(case):
    first = case.park(100, Reason.HISTORY_END, history=100)
    case.park(200, history=100, keys=forked_at(110))
    assert case.settle() == [100, 200]
    case.park(128, Reason.SHARED_PREFIX, history=300, resumed_key=first.key)
    case.park(300, Reason.HISTORY_END, history=300, resumed_key=first.key)
    case.park(400, history=300, keys=forked_at(310), resumed_key=first.key)
    assert case.settle() == [300]


@pytest.mark.parametrize(
    ("earlier", "is_history_written", "expected"),
    [
        (Reason.HISTORY_END, True, [300]),
        (Reason.HISTORY_END, False, [400]),
        (Reason.ANSWER_END, True, [300, 400]),
    ],
)
def test_after_a_handoff_an_answer_that_will_be_rewritten_gives_way_to_the_peers_history(
    case, earlier, is_history_written, expected
):
    case.park(100, earlier, history=100)
    case.settle()
    case.park(400, is_extending=True, history=300)
    assert case.settle() == [400]
    if is_history_written:
        end = link_at(KEYS, 300)
        case.pool.directory.change({end.key: PooledSnapshot(end, history=end)})
    assert case.settle(20) == expected


def test_a_state_that_the_directory_tells_of_late_is_removed_too(case):
    old = case.park(200, history=150)
    case.settle()
    entry = case.pool.directory.entries[old.key]
    case.pool.directory.change({old.key: None})
    case.park(400, is_extending=True, history=300)
    case.settle()
    case.pool.directory.change({old.key: entry})
    assert case.pool.has_work(20)
    assert case.settle(20) == [400]


def test_at_k3s_size_a_small_step_waits_longer_and_a_short_prompt_is_not_written():
    costs = WriteCosts(449_000_000, 27_648)
    for _ in range(200):
        costs.on_prefill(7000, 1.0)
        costs.on_write(10**9, 1.0)
    assert costs.extra_wait_seconds(100_000, 0) == costs.extra_wait_seconds(100_000, 90_000) == 0
    assert 10 < costs.extra_wait_seconds(100_000, 99_300) < 20
    assert costs.extra_wait_seconds(100_000, 99_990) == 60
    assert costs.extra_wait_seconds(1000, 0) is None


def test_writes_begin_again_after_a_slow_spell():
    costs = WriteCosts(449_000_000, 27_648)
    for _ in range(200):
        costs.on_prefill(7000, 1.0)
        costs.on_write(10**9, 20.0)
    waits = [costs.extra_wait_seconds(100_000, 0) for _ in range(300)]
    assert (waits[0], waits[-1]) == (None, 0)


def test_an_answer_that_a_peer_has_pulled_is_left_to_that_peer(case):
    case.cache.use(case.park(200))
    assert case.settle() == []

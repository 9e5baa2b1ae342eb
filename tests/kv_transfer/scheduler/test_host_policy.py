"""What the host tier keeps, on a small allocator with no engine."""

import random
from collections import Counter

import pytest

from cluster_api.config import Config
from cluster_api.keys import PrefixKeys, pack_tokens
from kv_transfer.kinds import ROWS, STATE
from kv_transfer.layout import Layout
from kv_transfer.messages import HostReport, HostSpec, RankResults
from kv_transfer.scheduler.cache import SnapshotCache
from kv_transfer.scheduler.host_tier import HostTier
from kv_transfer.scheduler.interfaces import CacheSpec
from kv_transfer.scheduler.retention import Reason

SESSION_TOKENS, SESSION_BLOCKS = 9 * 64, 10


class Worker:
    block_sizes, kinds = (64, 64), (ROWS, STATE)

    def __init__(self, num_blocks, num_slots, num_ranks=1, config=None):
        self.num_blocks, self.num_ranks, self.pins = num_blocks, num_ranks, Counter()
        self.cache = SnapshotCache(lambda _: None, num_blocks / 16)
        host = HostSpec(num_slots, 1, num_ranks, (1, num_ranks))
        spec = CacheSpec(Layout(()), {}, num_ranks, 64, 1, False, host=host)
        self.now = 0.0
        self.tier = HostTier(config or Config(), spec, self.cache, self, lambda: self.now)

    @property
    def idle_blocks(self):
        return {b for b in range(self.num_blocks) if self.cache.holds(b) and not self.pins[b]}

    @property
    def num_used_blocks(self):
        return len(+self.pins)

    @property
    def num_parked_blocks(self):
        return len(self.idle_blocks)

    def pin(self, blocks):
        self.pins.update(blocks)

    def unpin(self, blocks):
        self.pins.subtract(blocks)

    def num_free_without(self, blocks):
        return self.num_blocks - len({*+self.pins, *blocks})

    def allocate(self, count):
        while self.num_blocks - self.num_used_blocks - self.num_parked_blocks < count:
            self.cache.evict_one(self.idle_blocks)
        empty = [b for b in range(self.num_blocks) if not (self.cache.holds(b) or self.pins[b])]
        self.pin(empty[:count])
        return empty[:count]

    def finish_copies(self, is_damaged=False):
        while jobs := self.tier.take_jobs():
            for job in jobs:
                report = HostReport(job.id, [job.copies[0].host_block] * is_damaged, 0, 0.0)
                self.tier.on_rank_results([RankResults(host=[report])] * self.num_ranks)
        assert not +self.pins

    def add_session(self, number, reason=Reason.ANSWER_END, rungs=()):
        """A second after the last. `rungs` are in pages."""
        self.now += 1
        keys, rows = PrefixKeys(pack_tokens([number] * SESSION_TOKENS), ""), self.allocate(9)
        for num_pages, why in [*((rung, Reason.INTERVAL) for rung in rungs), (9, reason)]:
            blocks = rows[:num_pages], self.allocate(1)
            snapshot = self.cache.park(keys, 64 * num_pages, blocks, why)
            self.tier.on_parked(snapshot)
            self.unpin(blocks[1])
        self.unpin(rows)
        self.finish_copies()
        return snapshot.key

    def holds(self, key):
        return bool(self.cache.get(key) or self.tier.cache.get(key))


def test_the_cache_and_a_tier_of_its_size_hold_more_than_either():
    worker = Worker(10 * SESSION_BLOCKS, 10 * SESSION_BLOCKS)
    keys = [worker.add_session(number) for number in range(15)]
    for key in random.Random(0).choices(keys, k=100):
        if not worker.cache.get(key):
            assert worker.tier.reload(worker.tier.cache.get(key), 0)
            worker.finish_copies()
        worker.cache.use(worker.cache.get(key))


def test_a_cheap_state_of_a_recent_session_does_not_bring_its_rows_into_a_full_tier():
    worker = Worker(10 * SESSION_BLOCKS, 5 * SESSION_BLOCKS)
    keys = [worker.add_session(number) for number in range(10)]
    newest = worker.cache.get(keys[-1])
    worker.pin(rows := newest.blocks[0][:8])
    blocks = rows, worker.allocate(1)
    rung = worker.cache.park(newest.keys, 8 * 64, blocks, Reason.INTERVAL)
    worker.unpin(rung.block_ids())
    worker.finish_copies()
    assert {each.key for each in worker.tier.cache} == set(keys[:5])


@pytest.mark.parametrize("num_slots", [3, SESSION_BLOCKS])
def test_a_tiny_tier_comes_to_rest_and_leaks_no_slot(num_slots):
    worker = Worker(10 * SESSION_BLOCKS, num_slots)
    for number in range(15):
        worker.add_session(number)
    assert len(list(worker.tier.cache)) == num_slots // SESSION_BLOCKS
    worker.tier.clear()
    assert worker.tier.slots.num_empty == num_slots


def test_ranks_keep_one_copy_of_the_rows_and_each_its_own_state():
    worker = Worker(100, 100, num_ranks=8)
    worker.add_session(0)
    assert worker.tier.slots.num_empty == 100 - 9 - 8


def test_a_damaged_reload_parks_nothing_and_is_not_tried_again():
    worker = Worker(100, 100)
    key = worker.add_session(0)
    worker.cache.evict(worker.cache.get(key))
    assert worker.tier.reload(worker.tier.cache.get(key), 0)
    worker.finish_copies(is_damaged=True)
    assert not worker.cache.get(key)
    assert not worker.tier.cache.get(key)


def test_lent_slots_outlast_a_purge_and_a_snapshot_is_lent_again_only_as_a_last_resort():
    worker = Worker(2 * SESSION_BLOCKS, 2 * SESSION_BLOCKS, num_ranks=2)
    tier, key = worker.tier, worker.add_session(0)
    saved = tier.cache.get(key)
    first = tier.lend(saved, may_repeat=False)
    assert tier.lend(saved, may_repeat=False) is None
    second = tier.lend(saved, may_repeat=True)
    tier.clear()
    for lent in (first, second):
        assert tier.slots.num_empty < tier.slots.num_slots
        lent.give_back()
    assert tier.slots.num_empty == tier.slots.num_slots


@pytest.mark.parametrize(
    ("protocol", "setting", "is_lent"),
    [
        ("rdma", None, False),
        ("rdma", True, True),
        ("tcp", False, False),
        ("nvlink_intra", True, False),
    ],
)
def test_only_a_tier_that_the_transport_reaches_is_lent(protocol, setting, is_lent):
    config = Config(transfer={"protocol": protocol}, host_cache={"direct_reads": setting})
    worker = Worker(SESSION_BLOCKS, SESSION_BLOCKS, config=config)
    saved = worker.tier.cache.get(worker.add_session(0))
    assert bool(worker.tier.lend(saved, may_repeat=True)) == is_lent


@pytest.mark.parametrize("num_before", [1, 4, 6])
def test_what_a_request_waits_for_outlasts_any_number_of_new_sessions(num_before):
    """At first it is in both tiers, and later only in the host's."""
    worker = Worker(4 * SESSION_BLOCKS, 3 * SESSION_BLOCKS)
    key, *_ = [worker.add_session(number) for number in range(num_before)]
    key = key if num_before < 6 else next(iter(worker.tier.cache)).key
    worker.tier.set_awaited({key})
    for number in range(10, 30):
        worker.add_session(number)
    assert worker.cache.get(key) or worker.tier.cache.get(key)
    worker.tier.set_awaited(())
    for number in range(30, 50):
        worker.add_session(number)
    assert not (worker.cache.get(key) or worker.tier.cache.get(key))
    assert worker.tier.slots.num_unpinned == worker.tier.slots.num_slots


def test_a_full_tier_gives_up_the_rungs_of_newer_sessions_before_the_end_of_an_older_one():
    worker = Worker(4 * SESSION_BLOCKS, 12 * SESSION_BLOCKS)
    keys = [worker.add_session(number, rungs=range(1, 9)) for number in range(12)]
    assert all(map(worker.holds, keys))


def test_what_was_handed_off_displaces_no_session_until_that_has_long_been_idle():
    worker = Worker(2 * SESSION_BLOCKS, 3 * SESSION_BLOCKS)
    keys = [worker.add_session(number) for number in range(3)]
    for number in range(10, 20):
        worker.add_session(number, Reason.HANDED_OFF)
    assert all(map(worker.holds, keys))
    worker.now += 600
    for number in range(20, 30):
        worker.add_session(number, Reason.HANDED_OFF)
    assert not any(map(worker.holds, keys))


@pytest.mark.parametrize("num_uses", [0, 2])
def test_a_snapshot_keeps_its_uses_through_the_tier_and_reloads_add_none(num_uses):
    worker = Worker(2 * SESSION_BLOCKS, 20 * SESSION_BLOCKS)
    key = worker.add_session(0)
    for _ in range(num_uses):
        worker.cache.use(worker.cache.get(key))
    for round_number in range(1, 4):
        for number in range(3):
            worker.add_session(10 * round_number + number)
        assert not worker.cache.get(key)
        assert worker.tier.reload(worker.tier.cache.get(key), 0)
        worker.finish_copies()
        assert worker.cache.get(key).num_uses == worker.tier.cache.get(key).num_uses == num_uses


def fill_both_tiers(worker):
    """The tier holds only sessions that ended long ago, and the cache only live ones."""
    for number in range(100, 130):
        worker.add_session(number)
    for snapshot in list(worker.cache):
        worker.cache.evict(snapshot)
    worker.now += 600
    return [worker.add_session(number) for number in range(10)]


@pytest.mark.parametrize("num_blocks", [30, 60, 95])
def test_a_large_allocation_waits_until_its_victims_are_saved(num_blocks):
    worker = Worker(10 * SESSION_BLOCKS, 20 * SESSION_BLOCKS)
    keys = fill_both_tiers(worker)
    is_saved_ahead = num_blocks <= 35
    assert worker.tier.make_way(num_blocks) == is_saved_ahead
    worker.finish_copies()
    assert worker.tier.make_way(num_blocks)
    worker.allocate(num_blocks)
    assert all(map(worker.holds, keys))


def test_rows_that_a_superseded_state_shares_with_a_live_one_do_not_count_as_room():
    worker = Worker(10 * SESSION_BLOCKS, 20 * SESSION_BLOCKS)
    keys = fill_both_tiers(worker)[1:]
    for key in keys:
        live = worker.cache.get(key)
        worker.pin(rows := live.blocks[0][:8])
        earlier = worker.cache.park(live.keys, 512, (rows, worker.allocate(1)), Reason.ANSWER_END)
        worker.unpin(earlier.block_ids())
        worker.cache.supersede(live.keys, 512)
        worker.finish_copies()
    assert not worker.tier.make_way(60)


def test_an_allocation_does_not_wait_for_a_tier_that_can_take_nothing():
    worker = Worker(10 * SESSION_BLOCKS, 3)
    for number in range(10):
        worker.add_session(number)
    assert worker.tier.make_way(95)


@pytest.mark.parametrize(("num_blocks", "is_saved"), [(1, False), (91, True)])
def test_a_running_turns_last_state_is_saved_only_when_it_is_about_to_go(num_blocks, is_saved):
    worker = Worker(10 * SESSION_BLOCKS, 20 * SESSION_BLOCKS)
    fill_both_tiers(worker)
    rows, state = worker.allocate(9), worker.allocate(1)
    keys = PrefixKeys(pack_tokens([99] * SESSION_TOKENS), "")
    running = worker.cache.park(keys, SESSION_TOKENS, (rows, state), Reason.NEAR_END)
    worker.unpin(state)
    while not worker.tier.make_way(num_blocks):
        for job in worker.tier.take_jobs():
            worker.tier.on_rank_results([RankResults(host=[HostReport(job.id, [], 0, 0.0)])])
    assert bool(worker.tier.cache.get(running.key)) == is_saved


@pytest.mark.parametrize(("reason", "is_kept"), [(Reason.PREAMBLE, True), (Reason.INTERVAL, False)])
def test_the_tier_keeps_a_preamble_whose_session_is_still_in_the_cache(reason, is_kept):
    worker = Worker(4 * SESSION_BLOCKS, 2 * SESSION_BLOCKS)
    older = worker.add_session(0)
    worker.cache.evict(worker.cache.get(older))
    worker.now += 600
    second = worker.add_session(2)
    worker.tier.cache.evict(worker.tier.cache.get(second))
    keys, rows = PrefixKeys(pack_tokens([1] * SESSION_TOKENS), ""), worker.allocate(9)
    rung = worker.cache.park(keys, 4 * 64, (rows[:4], worker.allocate(1)), reason)
    worker.tier.on_parked(rung)
    end = worker.cache.park(keys, SESSION_TOKENS, (rows, worker.allocate(1)), Reason.ANSWER_END)
    worker.unpin({*rung.block_ids(), *end.block_ids()})
    worker.finish_copies()
    worker.cache.evict(rung)
    worker.add_session(3)
    assert worker.tier.cache.get(second)
    assert bool(worker.tier.cache.get(rung.key)) == is_kept


def test_running_turns_displace_idle_sessions_from_a_sixteenth_of_the_tier_at_most():
    worker = Worker(3 * SESSION_BLOCKS, 32 * SESSION_BLOCKS)
    for number in range(40):
        worker.add_session(number)
    worker.now += 10
    running = []
    for number in (97, 98, 99):
        keys = PrefixKeys(pack_tokens([number] * SESSION_TOKENS), "")
        blocks = worker.allocate(9), worker.allocate(1)
        running.append(worker.cache.park(keys, SESSION_TOKENS, blocks, Reason.NEAR_END))
        worker.unpin(blocks[1])
    assert not worker.tier.make_way(3)
    assert sum(bool(worker.tier.cache.get(each.key)) for each in running) == 2

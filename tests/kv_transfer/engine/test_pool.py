"""An engine that has forgotten a snapshot resumes from a real Mooncake Store."""

import signal

import psutil
import pytest

from tests.kv_transfer.engine.test_host_tier import damage
from tests.support.answers import assert_same, fresh_salt, prompt_of
from tests.support.cluster import freeze, wait_for
from tests.support.rig import ask, key_of
from tests.support.store import names_in
from tests.support.tamper import count_pooled_bytes, tamper

pytestmark = pytest.mark.engine

READS = "baton_worker_pool_reads_total"


@pytest.fixture
def pooled(pooled_rig):
    """A prompt whose end is in the pool alone: a request that pulls it, its key, and the answer."""
    salt, prompt = fresh_salt(), prompt_of(150)
    cold = pooled_rig.run(ask(prompt, salt))
    pooled_rig.move_to_pool()
    return ask(prompt, salt, from_pool=149), key_of(prompt[:149], salt), cold


@pytest.mark.parametrize("blocks, more", [(0, 1), (0, 2), (1, -1), (1, 0), (1, 1), (2, 1)])
def test_cold_cached_and_pooled_answers_match_around_block_edges(pooled_rig, blocks, more):
    rig, salt = pooled_rig, fresh_salt()
    prompt = prompt_of(blocks * rig.block_size() + more)
    cold, cached = rig.run(ask(prompt, salt)), rig.run(ask(prompt, salt))
    rig.move_to_pool()
    rig.fill_with_nan()
    pulled = rig.run(ask(prompt, salt, from_pool=len(prompt) - 1))
    assert cached.cached == pulled.cached == len(prompt) - 1
    assert pulled.source == ("POOL" if len(prompt) > 1 else "NONE")
    assert_same(cached, cold)
    assert_same(pulled, cold)


def test_rows_are_stored_once_and_only_the_lacking_ones_are_read(pooled_rig, store_address):
    rig, salt, prompt = pooled_rig, fresh_salt(), prompt_of(1100)
    rig.order_pool("purge")
    turn = prompt + rig.run(ask(prompt, salt)).tokens + prompt_of(500)
    cold = rig.run(ask(turn, salt))
    rig.move_to_pool()
    ends = [int(name.split("/")[4]) for name in names_in(store_address) if "/r0of1/" in name]
    assert sorted(end for end in ends if end % 512 == 0) == [512, 1024, 1536]
    whole = rig.run(ask(turn, salt, from_pool=len(turn) - 1))
    rig.evict_all()
    rig.run(ask(prompt, salt))
    partial = rig.run(ask(turn, salt, from_pool=len(turn) - 1))
    assert whole.moved_bytes - partial.moved_bytes == 1024 * 576 * 4
    assert_same(partial, cold)


@pytest.mark.parametrize(
    "kind, part",
    [
        ("corrupt", "s3of"),
        ("corrupt", "r0of"),
        ("short", "s0of"),
        ("long", "r0of"),
        ("foreign", "s1of"),
    ],
)
def test_a_bad_entry_is_a_miss_is_removed_and_is_counted(
    pooled_rig, pooled, store_address, kind, part
):
    rig, (request, key, cold) = pooled_rig, pooled
    names = names_in(store_address, key)
    (target,), (other,) = ([n for n in names if f"/{p}" in n] for p in (part, "s2of"))
    rig.call(tamper, kind, target, other)
    before = rig.metric(READS, outcome="rejected")
    result = rig.run(request)
    assert (result.cached, result.miss) == (0, "pool_miss")
    assert rig.metric(READS, outcome="rejected") == before + 1
    assert_same(result, cold)
    # Had the bad object stayed, the new write would have skipped it.
    rig.move_to_pool()
    again = rig.run(request)
    assert again.source == "POOL"
    assert_same(again, cold)


def test_an_object_that_vanishes_beside_live_streams_costs_one_request_its_hit(
    pooled_rig, pooled, store_address
):
    rig, (request, key, cold) = pooled_rig, pooled
    (rows,) = (name for name in names_in(store_address, key) if "/r0of" in name)
    rig.call(tamper, "vanished", rows, rows)
    wait_for(lambda: key not in rig.pooled(), what="the state to be withdrawn with its rows")
    *streams, result = rig.run(*(ask(prompt_of(9), max_tokens=12) for _ in range(8)), request)
    assert (result.cached, result.miss) == (0, "pool_miss")
    assert_same(result, cold)
    assert all(len(stream.tokens) == 12 for stream in streams)


def test_another_salt_finds_nothing(pooled_rig, pooled):
    request, _, cold = pooled
    request.request.cache_salt = fresh_salt()
    result = pooled_rig.run(request)
    assert result.cached == 0
    assert_same(result, cold)


def test_a_purge_empties_the_pool(pooled_rig, pooled, store_address):
    assert pooled[1] in pooled_rig.pooled()
    pooled_rig.order_pool("purge")
    assert all(name.startswith("baton/purged/") for name in names_in(store_address))
    assert not pooled_rig.pooled()


def test_32_sessions_on_a_pool_that_evicts_all_match(pooled_rig):
    rig, salt = pooled_rig, fresh_salt()
    prompts = [prompt_of(20, seed) for seed in range(32)]
    turns, cold = [], []
    for batch in (prompts[:16], prompts[16:]):
        cold += rig.run(*(ask(prompt, salt, max_tokens=2) for prompt in batch))
        rig.move_to_pool()
        turns += [ask(prompt, salt, from_pool=19, max_tokens=2) for prompt in batch]
    before = rig.metric(READS, outcome="hit")
    results = rig.run(*turns)
    for result, expected in zip(results, cold, strict=True):
        assert_same(result, expected)
    num_hits = sum(result.source == "POOL" for result in results)
    assert 0 < num_hits < 32
    assert rig.metric(READS, outcome="hit") == before + num_hits


@pytest.mark.parametrize("keeps_answers", [True, False])
def test_after_30_turns_with_pauses_a_session_takes_little_more_than_one_snapshot(
    pooled_rig, store_address, keeps_answers
):
    rig, salt, prompt = pooled_rig, fresh_salt(), prompt_of(100)
    rig.order_pool("purge")
    before = rig.metric("baton_worker_pool_writes_total", outcome="written")
    for turn in range(30):
        answer = rig.run(ask(prompt, salt, max_tokens=3)).tokens
        rig.pause()
        last = prompt + answer[:-1] if keeps_answers else prompt[:-1]
        prompt = prompt + (answer if keeps_answers else []) + prompt_of(20, turn + 1)
    assert rig.metric("baton_worker_pool_writes_total", outcome="written") >= before + 30
    assert rig.call(count_pooled_bytes) <= 1.3 * rig.call(count_snapshot_bytes, len(last))
    rig.evict_all()
    resumed = rig.run(ask(prompt, salt, from_pool=len(last)))
    assert (resumed.source, resumed.cached) == ("POOL", len(last))
    assert_same(resumed, rig.run(ask(prompt, fresh_salt())))


def count_snapshot_bytes(rig, num_tokens):
    return rig.memory.layout.state_bytes() + num_tokens * rig.memory.layout.row_bytes()


def watch_writes(rig):
    """Write everything. Returns the most blocks of the engine's cache that were pinned."""
    pinned = []
    rig.snapshots.pool.flush()
    rig.step_until(
        lambda: (
            pinned.append(rig.scheduler.tables.num_used_blocks) or not rig.snapshots.pool.is_busy
        )
    )
    return max(pinned)


@pytest.mark.parametrize("is_evicted", [False, True])
def test_a_write_reads_the_host_tier_and_pins_nothing_in_the_cache(pooled_rig, is_evicted):
    rig, salt, prompt = pooled_rig, fresh_salt(), prompt_of(900)
    rig.order_pool("purge")
    rig.reset()
    rig.use_host_tier()
    cold = rig.run(ask(prompt, salt))
    if is_evicted:
        rig.evict_parked()
        rig.fill_with_nan()
    rig.use_pool()
    assert rig.call(watch_writes) == 0
    rig.evict_all()
    pulled = rig.run(ask(prompt, salt, from_pool=899))
    assert pulled.source == "POOL"
    assert_same(pulled, cold)


@pytest.mark.parametrize("is_state", [False, True])
def test_a_damaged_host_copy_never_reaches_the_pool(pooled_rig, is_state):
    rig, salt, prompt = pooled_rig, fresh_salt(), prompt_of(150)
    rig.reset()
    rig.use_host_tier()
    rig.run(ask(prompt, salt))
    rig.evict_parked()
    rig.call(damage, is_state)
    rig.use_pool()
    rig.move_to_pool()
    assert key_of(prompt[:149], salt) not in rig.pooled()


def write_format(rig, version):
    for side in (rig.snapshots.pool, rig.worker._pool):
        side._names = side._names.in_format(version)


def test_an_engine_resumes_from_an_entry_of_format_1(pooled_rig, store_address):
    """test_released_entries.py holds format 1, as written here, to the released bytes."""
    rig, salt, prompt = pooled_rig, fresh_salt(), prompt_of(200)
    rig.order_pool("purge")
    rig.call(write_format, 1)
    try:
        cold = rig.run(ask(prompt, salt))
        rig.move_to_pool()
    finally:
        rig.call(write_format, 2)
    assert not any(name.startswith("baton/2/") for name in names_in(store_address))
    rig.fill_with_nan()
    pulled = rig.run(ask(prompt, salt, from_pool=199))
    assert (pulled.source, pulled.cached) == ("POOL", 199)
    assert_same(pulled, cold)


def test_a_frozen_store_costs_a_hit_and_is_used_again_when_it_wakes(pooled_rig, store):
    rig, salt, prompt = pooled_rig, fresh_salt(), prompt_of(150)
    rig.order_pool("purge")
    cold = rig.run(ask(prompt, salt))
    rig.move_to_pool()
    store.signal(signal.SIGSTOP)
    for process in (leader := psutil.Process(store.process.pid), *leader.children(recursive=True)):
        freeze(process.pid)
    try:
        missed = rig.run(ask(prompt, salt, from_pool=149), settle=False)
    finally:
        store.signal(signal.SIGCONT)
    assert (missed.cached, missed.miss) == (0, "pool_miss")
    assert_same(missed, cold)

    def hit():
        rig.use_pool()
        salt = fresh_salt()
        rig.run(ask(prompt, salt))
        rig.move_to_pool()
        return (result := rig.run(ask(prompt, salt, from_pool=149))).cached and result

    assert_same(wait_for(hit, 60), cold)


def test_what_a_distrusted_worker_wrote_is_withdrawn_and_never_loaded(pooled_rig, pooled):
    rig, (request, key, cold) = pooled_rig, pooled
    rig.order_pool("distrust", "another-worker")
    assert rig.run(request).source == "POOL"
    rig.move_to_pool()
    rig.order_pool("distrust", "rig")
    wait_for(lambda: key not in rig.pooled(), what="the entry to be withdrawn")
    assert rig.run(request).cached == 0
    # The entry is offered again, over the objects of the first write.
    rig.move_to_pool()
    result = rig.run(request)
    assert result.cached == 0
    assert_same(result, cold)

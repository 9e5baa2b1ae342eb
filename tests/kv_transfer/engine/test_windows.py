"""A model with sliding windows of 48 tokens, whose engine frees the pages behind them."""

import pytest

from tests.support.answers import assert_same, fresh_salt, prompt_of
from tests.support.rig import ask, open_rig

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def shared_rig(store_address):
    settings = {"model": "window-mini", "pool.address": store_address, "pool.min_tokens": 1}
    settings |= {"pool.list_seconds": 0.5, "retention.ladder_min_tokens": 0}
    flags = ["--async-scheduling", "--max-model-len=1024", "--max-num-batched-tokens=200"]
    with open_rig(settings, [*flags, f"--kv-cache-memory-bytes={48 << 20}"]) as rig:
        yield rig


@pytest.mark.parametrize("length", [30, 48, 129, 140, 400])
def test_a_handoff_brings_the_window_into_blocks_that_held_nan(rig, length):
    moved = rig.handoff(prompt_of(length), "nan")
    assert (moved.source, moved.cached) == ("PEER", length - 1)
    assert_same(moved, rig.run(ask(prompt_of(length))))


@pytest.mark.parametrize("place", ["cache", "host tier", "pool"])
def test_the_next_turn_resumes_with_the_window_of_the_answers_end(pooled_rig, place):
    rig, salt, prompt = pooled_rig, fresh_salt(), prompt_of(390)
    if place == "host tier":
        rig.use_host_tier()
    turn = prompt + rig.run(ask(prompt, salt)).tokens + prompt_of(20)
    if place != "cache":
        rig.move_to_pool() if place == "pool" else rig.evict_parked()
        rig.fill_with_nan()
    warm = rig.run(ask(turn, salt, from_pool=395 * (place == "pool")))
    assert (warm.cached, warm.source) == (395, "POOL" if place == "pool" else "LOCAL")
    assert_same(warm, rig.run(ask(turn)))


def test_a_branch_resumes_only_where_a_window_was_kept(rig):
    salt, prompt = fresh_salt(), prompt_of(500)
    rig.run(ask(prompt, salt, checkpoints=[150]))
    branch = prompt[:330] + prompt_of(20, 1)
    warm = rig.run(ask(branch, salt))
    assert warm.cached == 150
    assert_same(warm, rig.run(ask(branch)))

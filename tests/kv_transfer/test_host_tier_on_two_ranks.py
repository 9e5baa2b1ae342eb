"""Tensor-parallel ranks share one host tier."""

import pytest

from kv_transfer.kinds import ROWS
from tests.kv_transfer.engine.test_host_tier import offer_from_tier, pull_offer
from tests.support.answers import assert_same, fresh_salt, prompt_of
from tests.support.rig import ask, open_rig

pytestmark = pytest.mark.engine

FLAGS = ["--tensor-parallel-size=2", "--max-model-len=4096", f"--kv-cache-memory-bytes={100 << 20}"]


def test_each_rank_reloads_and_offers_the_rows_that_the_other_saved(monkeypatch):
    monkeypatch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
    with open_rig({"pool.enabled": False, "retention.ladder_min_tokens": 0}, FLAGS) as rig:
        salt, prompt = fresh_salt(), prompt_of(2 * rig.block_size() + 10)
        turn = prompt + rig.run(ask(prompt, salt)).tokens + prompt_of(20)
        rig.evict_parked()
        rig.run(ask(turn[::-1]))  # overwrites its blocks
        cold = rig.run(ask(turn))
        warm = rig.run(ask(turn, salt))
        assert warm.cached == len(prompt) + 5
        assert_same(warm, cold)
        assert rig.call(slots_per_page) == 1
        rig.evict_parked()
        offer = rig.call(offer_from_tier, turn, salt, len(turn) - 1)
        assert not rig.parked()
        pulled = rig.call(pull_offer, turn, salt, offer)
        assert (pulled.cached, pulled.source) == (len(turn) - 1, "PEER")
        assert_same(pulled, cold)


def slots_per_page(rig):
    host, kinds = rig.snapshots.spec.host, rig.scheduler.tables.kinds
    assert host.num_sharers == 2
    return host.slots_per_block[kinds.index(ROWS)]

"""Sessions through the default cluster's HTTP API."""

import pytest

from tests.support.answers import assert_same, complete, fresh_salt, prompt_of
from tests.support.cluster import wait_for


@pytest.mark.parametrize("route", ["auto", "disaggregated"])
def test_a_turn_computes_at_most_two_tokens_that_were_seen_and_equals_a_cold_run(cluster, route):
    salt, history = fresh_salt(), []
    for turn, num_new in enumerate((150, 20, 250, 1)):
        prompt = history + prompt_of(num_new, turn)
        warm = complete(cluster, prompt, route, salt)
        assert warm.cached >= len(history) - 2
        assert_same(warm, complete(cluster, prompt, "local"))
        history = prompt + warm.tokens


@pytest.mark.parametrize("route", ["auto", "disaggregated"])
def test_a_shared_prefix_is_reused_from_its_third_use(cluster, route):
    salt, prefix = fresh_salt(), prompt_of(205)
    prompts = [[*prefix, 40 + use, *prompt_of(90, use)] for use in range(3)]
    third = [complete(cluster, prompt, route, salt) for prompt in prompts][2]
    assert len(prefix) - 64 < third.cached <= len(prefix)
    assert_same(third, complete(cluster, prompts[2], "local"))


def test_reuse_misses_and_pool_writes_are_exported(cluster):
    series = [
        ("baton_cached_tokens_total", {"source": "local"}),
        ("baton_missed_tokens_total", {"reason": "new_tokens"}),
        ("baton_worker_pool_writes_total", {"outcome": "written"}),
    ]
    before = [cluster.metric(name, **labels) for name, labels in series]
    salt = fresh_salt()
    for _ in range(2):
        complete(cluster, prompt_of(100), "local", salt)
    for (name, labels), old in zip(series, before, strict=True):
        wait_for(lambda n=name, of=labels, old=old: cluster.metric(n, **of) > old, what=name)

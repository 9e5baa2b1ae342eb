import itertools
import random

import pytest

from cluster_api.config import load_config
from cluster_api.config.autoscale import AutoscaleConfig
from cluster_api.errors import UserError
from router.autoscale.sizing import PoolSizer


def follow(demands, initial=4, ready=4, bounds=(1, 20)):
    """The wanted size after each second, with the default settings."""
    sizer = PoolSizer(AutoscaleConfig(), bounds, initial, 0)
    return [sizer.update(demand, ready, now) for now, demand in enumerate(demands, 1)]


def sizes(wanted):
    return [size for size, _ in itertools.groupby(wanted)]


def test_a_pool_grows_only_when_the_need_has_lasted():
    assert sizes(follow([2.8] * 30 + [9] * 14 + [2.8] * 30)) == [4]
    wanted = follow([2.8] * 30 + [6] * 30)
    assert sizes(wanted) == [4, 8]
    assert wanted.index(8) == 30 + 15


def test_waiting_for_new_workers_does_not_ask_for_more():
    assert sizes(follow([6] * 1800)) == [4, 8]


def test_a_pool_shrinks_to_what_its_busiest_recent_moment_needed():
    wanted = follow([2.8] * 400 + [0.2] * 100 + [1.1] + [0.2] * 400)
    assert sizes(wanted) == [4, 2, 1]
    assert (wanted.index(2), wanted.index(1)) == (700, 801)


@pytest.mark.parametrize("middle", [1.6, 3.2, 4.8, 8.0])
def test_noise_around_a_threshold_does_not_flap(middle):
    noise = random.Random(0)
    demands = [middle * noise.uniform(0.9, 1.1) for _ in range(100)]
    wanted = follow([demand for demand in demands for _ in range(20)], initial=1, ready=1)
    assert wanted == sorted(wanted)


def test_a_restarted_router_does_not_shrink_the_pool_that_it_finds():
    wanted = follow([0] * 310, initial=1, ready=9)
    assert set(wanted[:299]) == {9}
    assert wanted[-1] == 1


def test_the_bounds_hold():
    assert follow([1000] * 20, bounds=(2, 5))[-1] == 5
    assert follow([0] * 400, bounds=(2, 5))[-1] == 2


@pytest.mark.parametrize("setting", [{"min_decode": 65}, {"max_prefill": 0}, {"low_load": 0.9}])
def test_crossed_bounds_are_refused(setting):
    with pytest.raises(UserError, match="must not exceed"):
        load_config(overrides={"autoscale": setting}, environment={})

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster_api.config.autoscale import AutoscaleConfig
from cluster_api.proto.worker_pb2 import Hello
from router.autoscale.roles import OTHER_ROLE, Pool, RoleBalancer, needy_role, pick_mover


def pools(prefill, decode, bounds=(1, 8)):
    return {"prefill": Pool(*prefill, bounds), "decode": Pool(*decode, bounds)}


@pytest.mark.parametrize(
    ("situation", "expected"),
    [
        (pools((2, 0.1), (1, 1.5)), "decode"),
        (pools((1, 3.0), (3, 0.5)), "prefill"),
        (pools((2, 0.1), (1, 0.7)), None),
        (pools((2, 1.9), (2, 2.0)), None),
        (pools((1, 0.0), (1, 9.0), bounds=(0, 8)), None),
        (pools((2, 0.0), (2, 9.0), bounds=(2, 8)), None),
        (pools((2, 0.0), (2, 9.0), bounds=(1, 2)), None),
    ],
)
def test_which_pool_takes_a_worker(situation, expected):
    assert needy_role(situation, 0.8) == expected


POOL = st.tuples(st.integers(0, 8), st.floats(0, 20))


@given(POOL, POOL)
def test_a_move_is_never_undone_under_the_same_traffic(prefill, decode):
    before = pools(prefill, decode)
    if role := needy_role(before, 0.8):
        after = {
            name: pool._replace(num_ready=pool.num_ready + (1 if name == role else -1))
            for name, pool in before.items()
        }
        assert needy_role(after, 0.8) != OTHER_ROLE[role]


def test_the_wait_starts_again_when_the_need_lapses_or_the_pools_change():
    short, calm, moved = pools((3, 0), (1, 4)), pools((3, 0), (1, 0)), pools((2, 0), (2, 4))
    balancer, seconds = RoleBalancer(AutoscaleConfig()), [short] * 29 + [calm] + [short] * 29
    seconds += [moved] * 31
    decisions = [balancer.update(situation, now) for now, situation in enumerate(seconds)]
    assert decisions == [None] * 89 + ["decode"]


def hello(worker_id, role, **fields):
    return Hello(worker_id=worker_id, role=role, **{"max_running": 8, **fields})


@pytest.mark.parametrize(
    "unlike",
    [
        {"max_running": 4},
        {"max_step_tokens": 9},
        {"tensor_parallel_size": 8},
        {"traits": {"weights": "other"}},
        {"failure_domain": "one group"},
    ],
)
def test_only_a_lone_worker_with_the_same_engine_moves(unlike):
    workers = [hello("d", "decode"), *(hello(name, "prefill", **unlike) for name in "yz")]
    assert pick_mover(workers, "decode") is None
    assert pick_mover([*workers, hello("a", "prefill")], "decode").worker_id == "a"


def test_every_router_picks_the_same_worker_and_a_visitor_goes_home_first():
    workers = [hello("decode-0", "decode"), hello("decode-1", "prefill"), hello("p", "prefill")]
    for order in (workers, workers[::-1]):
        assert pick_mover(order, "decode").worker_id == "decode-1"

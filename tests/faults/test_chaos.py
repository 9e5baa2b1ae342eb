import json

import pytest

from baton.chaos.faults import pair_up, plan_faults
from baton.chaos.memory import has_grown
from baton.chaos.streams import RecordedStream, find_difference
from tests.support.cluster import baton

WORKERS = ["decode-0", "decode-1", "prefill-0", "prefill-1"]


def stream(*tokens, logprob=-1.0, **fields):
    rivals = [{"token_id:8": -1.00001, "token_id:9": -3.0}] * len(tokens)
    return RecordedStream(
        list(tokens), [logprob] * len(tokens), rivals, **{"finish": "length", **fields}
    )


@pytest.mark.parametrize(
    ("actual", "is_greedy", "is_wrong"),
    [
        (stream(1, 2, 3), False, False),
        (stream(1, 9, 3), True, True),
        (stream(1, 8, 5), True, False),
        (stream(1, 8, 5), False, True),
        (stream(1, 2), True, True),
        (stream(1, 2, 3, 3), True, True),
        (stream(1, 2, 3, logprob=-1.1), True, True),
        (stream(1, 2, 3, logprob=float("nan")), True, True),
        (stream(1, finish="", is_abandoned=True), True, False),
    ],
)
def test_comparison_notices_every_difference_but_a_greedy_tie(actual, is_greedy, is_wrong):
    assert bool(find_difference(stream(1, 2, 3), actual, 1e-3, is_greedy)) == is_wrong


@pytest.mark.parametrize(
    ("level", "is_leak"),
    [
        (lambda step: 1550 + 20 * (step % 10), False),
        (lambda step: min(1000 + 12 * step, 1600), False),
        (lambda step: 1550 + 20 * (step % 10) + 5 * step, True),
    ],
    ids=["swings", "warm-up", "swings upwards"],
)
def test_only_steady_growth_counts_as_a_leak(level, is_leak):
    assert has_grown([level(step) for step in range(100)]) == is_leak
    assert not any(has_grown([level(0)] * length) for length in range(1, 5))


def test_seed_decides_the_faults():
    first = plan_faults(20, WORKERS, 1)
    assert first == plan_faults(20, WORKERS, 1) != plan_faults(20, WORKERS, 2)
    struck = {(fault.kind, fault.target.split("-")[0]) for fault in first}
    parts = ("decode", "prefill", "router", "store")
    assert struck >= {(kind, part) for kind in ("kill", "freeze") for part in parts}


@pytest.mark.parametrize("count", [0, 1, 4, 20])
def test_each_fault_strikes_once_and_never_two_workers_or_two_services_together(count):
    faults = plan_faults(count, WORKERS, 1)
    rounds = pair_up(faults)
    assert sorted(str(fault) for each in rounds for fault in each) == sorted(map(str, faults))
    kinds = [[fault.target in WORKERS for fault in each] for each in rounds]
    assert all(each in ([True], [True, False]) for each in kinds)


@pytest.mark.engine
def test_chaos_refuses_a_cluster_that_it_did_not_start():
    refused = baton("verify", "--chaos", "--url=http://127.0.0.1:1")
    assert refused.returncode == 1 and "starts itself" in refused.stderr


@pytest.mark.engine
def test_a_short_chaos_run_passes_with_reloads_and_two_faults_at_once():
    ended = baton("verify", "--chaos", "--requests=120", "--faults=4", "--seed=1", "--json")
    assert ended.stdout, ended.stderr
    result = json.loads(ended.stdout)
    assert result["problems"] == [] and ended.returncode == 0
    assert result["num_requests"] >= 120 and len(result["faults"]) == 4
    assert all(fault["beside"] for fault in result["faults"])
    assert result["num_reloads"] > 0

import time

import pytest

from cluster_api.access import Access
from cluster_api.config.security import SecurityConfig
from cluster_api.proto.generation_pb2 import FINISH_ERROR, Output

PLACED = Output(placement={"num_predicted_cached_tokens": 700})


def security(**limits):
    return SecurityConfig(tenants={"red": {"keys": ["r"], **limits}, "blue": {"keys": ["b"]}})


@pytest.fixture
def access(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 100.0)
    return Access(security(tokens_per_minute=60))


def serve(access, *outputs):
    """A prompt of 1,000 tokens. Returns its counts, and the seconds that the next must wait."""
    caller = access.identify("r")
    usage = access.open_usage(caller)
    for output in outputs:
        usage.open_prompt("one", 1000).observe(output)
    return list(usage.settle("red").values()), access.take_turn(caller, 100.0)


def test_the_limit_counts_what_was_computed_and_what_was_answered(access):
    first = Output(token_ids=[1, 2], reuse={"num_cached_tokens": 900})
    assert serve(access, PLACED, first, PLACED, Output(token_ids=[3])) == ([1000, 900, 3], 44)
    assert access.take_turn(access.identify("b"), 100.0) == 0
    assert [access.take_turn(access.identify("r"), now) for now in (143.0, 144.0)] == [1, 0]


def test_leaving_during_the_prefill_is_free_but_spends_the_limit(access):
    assert serve(access, PLACED) == ([], 241)


def test_a_failure_before_the_first_token_costs_nothing(access):
    assert serve(access, PLACED, Output(finish=FINISH_ERROR)) == ([], 0)


def test_a_reload_forgives_no_debt_but_takes_the_new_rate(access):
    serve(access, PLACED)
    for limits, wait in (({"tokens_per_minute": 60}, 241), ({"tokens_per_minute": 120}, 90.5)):
        access.set_keys(security(**limits))
        assert serve(access)[1] == wait
    access.set_keys(security())
    assert serve(access, PLACED)[1] == 0

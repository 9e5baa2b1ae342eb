import math

import pytest

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Canary, Report
from router.workers.canary import agree
from tests.support.scripted import GOOD_CANARY, Stage, canary, right_answer

WRONG = canary({9: -0.1, 1: -5.0}, {9: -0.1, 3: -5.0})
NAN = canary({1: math.nan, 2: math.nan}, {3: -0.1, 4: -3.0})
DRIFTED = canary({1: -1.1, 2: -1.5}, {3: -0.6, 4: -2.4})
ROUNDED = canary({1: -0.6, 2: -1.9}, {3: -0.15, 4: -2.8})


@pytest.fixture
def stage():
    stage = Stage()
    for name in "ab":
        stage.add(name, dtype="bfloat16")
    return stage


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (GOOD_CANARY, ROUNDED, True),
        (GOOD_CANARY, WRONG, False),
        (GOOD_CANARY, NAN, False),
        (GOOD_CANARY, canary(), False),
        (GOOD_CANARY, canary({1: -0.5, 2: -2.0}, {1: -0.1, 3: -4.0}), False),
        (canary({1: -1.0, 2: -1.1}, {3: -0.1}), canary({2: -1.0, 1: -1.1}, {7: -0.1}), True),
    ],
    ids=["rounding", "other tokens", "NaN", "no answer", "wrong decode step", "near tie"],
)
def test_canaries_agree_only_within_rounding(first, second, expected):
    assert agree(first, second, 0.5) == agree(second, first, 0.5) == expected


@pytest.mark.parametrize("bad", [WRONG, NAN])
def test_bad_canary_takes_a_worker_out_within_30_s_until_it_recovers(stage, bad):
    stage.workers["a"].canary = bad
    stage.run(30)
    assert stage.states() == {"a": "unhealthy", "b": "ready"}
    assert set(stage.workers["a"].received("distrust")) == {"a"}
    assert stage.workers["b"].received("distrust") == ["a"]
    stage.workers["a"].canary = GOOD_CANARY
    stage.run(4)
    assert stage.states() == {"a": "ready", "b": "ready"}


def test_states_left_by_a_condemned_worker_s_aborts_are_distrusted_too(stage):
    stage.ask(50)
    stage.dispatcher.place("a")
    stage.run(1)
    stage.fleet.on_report(stage.workers["a"].handle, Report(fault="NaN"))
    kinds = [command.WhichOneof("kind") for command in stage.workers["a"].commands]
    assert kinds[-2:] == ["abort", "distrust"]


def test_one_odd_canary_is_not_enough(stage):
    stage.fleet.on_report(stage.workers["a"].handle, Report(canary=WRONG))
    stage.run(30)
    assert not stage.workers["b"].received("distrust")


@pytest.mark.parametrize(("dtype", "state"), [("bfloat16", "ready"), ("float32", "unhealthy")])
def test_tolerance_follows_the_dtype(dtype, state):
    stage = Stage()
    stage.add("a", dtype=dtype).canary = ROUNDED
    stage.run(30)
    assert stage.states() == {"a": state}


@pytest.mark.parametrize(
    ("noise", "is_repeatable", "ran_alone", "latest", "state"),
    [
        (0.02, True, False, DRIFTED, "unhealthy"),
        (0.25, True, False, DRIFTED, "ready"),
        (0.25, True, False, WRONG, "unhealthy"),
        (0.25, True, True, ROUNDED, "unhealthy"),
        (0.25, True, True, GOOD_CANARY, "ready"),
        (0.25, False, True, ROUNDED, "ready"),
    ],
)
def test_canary_is_held_to_the_measured_noise_and_is_exact_when_alone(
    noise, is_repeatable, ran_alone, latest, state
):
    stage = Stage()
    first = Canary(steps=GOOD_CANARY.steps, noise=noise, is_repeatable=is_repeatable)
    worker = stage.add("a", first_canary=first, dtype="bfloat16")
    worker.canary = Canary(steps=latest.steps, ran_alone=ran_alone)
    stage.run(30)
    assert stage.states() == {"a": state}


def test_worker_that_was_always_wrong_is_outvoted_by_its_own_group_only(stage):
    stage.add("wrong", first_canary=WRONG, dtype="bfloat16")
    stage.add("other", first_canary=WRONG, dtype="bfloat16", weights="other")
    assert stage.states()["wrong"] == "unhealthy"
    stage.run(30)
    assert stage.states() == {"a": "ready", "b": "ready", "other": "ready", "wrong": "unhealthy"}


def test_silent_worker_leaves_and_its_stream_moves(stage):
    client = stage.ask(8)
    stage.dispatcher.place("a")
    stage.run(1)
    stage.run(25, frozen="a")
    assert stage.states() == {"a": "unhealthy", "b": "ready"}
    stage.dispatcher.place("b")
    stage.run(5)
    assert client.tokens == right_answer(8)
    assert stage.states() == {"a": "ready", "b": "ready"}


def test_busy_worker_stays_in(stage):
    for _ in range(90):
        stage.run(1, frozen="a")
        stage.fleet.on_report(stage.workers["a"].handle, Report(is_busy=True))
    assert not stage.workers["b"].received("distrust")


def test_router_that_was_itself_frozen_blames_nobody(stage):
    stage.tick(300)
    assert stage.states() == {"a": "ready", "b": "ready"}


def test_token_that_comes_with_a_fault_never_reaches_the_client(stage):
    client = stage.ask()
    stage.dispatcher.place("a")
    (submit,) = stage.workers["a"].received("submit")
    output = pb.Output(request_id=submit.attempt_id, token_ids=[0])
    stage.fleet.on_report(stage.workers["a"].handle, Report(outputs=[output], fault="NaN"))
    stage.dispatcher.place("b")
    stage.run(3)
    assert client.tokens == right_answer(5)

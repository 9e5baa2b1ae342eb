import pytest

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Report
from tests.support.routing import Desk, text
from tests.support.scripted import Stage, right_answer


def stage_of(*names, **domains):
    stage = Stage()
    for name in names:
        stage.add(name, "prefill" if name == "p" else "decode", domain=domains.get(name, ""))
    return stage


def streaming_on(stage, name):
    client = stage.ask(30)
    stage.dispatcher.place(name)
    stage.run(1)
    return client


def crash(stage, name):
    """A step raises, and the worker names the attempts that it has not answered."""
    worker = stage.workers[name]
    suspects = worker.handle.attempts.keys() - worker.attempts.keys()
    stage.fleet.on_report(worker.handle, Report(is_busy=True, suspects=suspects))
    stage.kill(name)


def trial_ids(stage):
    return [ticket.trial_id for ticket in stage.dispatcher.waiting]


def test_a_stream_outlives_any_number_of_crashes_that_others_are_named_for():
    stage = stage_of(*"abcd")
    stream = streaming_on(stage, "a")
    for name, following in ["ab", "bc", "cd"]:
        culprit = stage.ask()
        stage.dispatcher.place(name)
        crash(stage, name)
        culprit.life.cancel()
        stage.dispatcher.place(following)
        stage.run(1)
    stage.run(20)
    assert stream.tokens == right_answer(30) and not stage.fleet.reserved_ids


def test_of_two_suspects_each_is_tried_alone_and_only_the_culprit_fails():
    stage = stage_of("a", "b", "c", "p")
    innocent, culprit = stage.ask(30), stage.ask()
    stage.dispatcher.place("a")
    stage.dispatcher.place("a")
    crash(stage, "a")
    assert trial_ids(stage) == ["p"]
    stage.dispatcher.place("p")
    stage.run(1)
    assert trial_ids(stage) == [""]  # it has passed, and leaves the prefill worker first
    stage.dispatcher.place("b")
    stage.run(1)
    assert trial_ids(stage) == ["p"]
    stage.dispatcher.place("p")
    crash(stage, "p")
    stage.run(20)
    assert culprit.outputs[-1].error.message == "two workers failed while running this request"
    assert innocent.tokens == right_answer(30) and not stage.fleet.reserved_ids


def test_streams_leave_the_whole_failure_domain_before_a_trial():
    stage = stage_of(*"abcd", b="pair", c="pair")
    streams = [streaming_on(stage, name) for name in "cd"]
    stage.ask()
    stage.dispatcher.place("a")
    crash(stage, "a")
    assert stage.fleet.reserved_ids == {"b", "c"} and not trial_ids(stage)
    stage.run(0.5)
    stage.dispatcher.place("d")
    stage.run(0.5)
    assert trial_ids(stage) == ["b"]
    stage.run(20)
    assert [each.tokens for each in streams] == [right_answer(30)] * 2


@pytest.mark.parametrize("is_replaced", [True, False])
def test_the_last_worker_is_not_risked(is_replaced):
    stage = stage_of("a", "p")
    suspect = stage.ask()
    stage.dispatcher.place("a")
    crash(stage, "a")
    stage.run(10)
    assert not trial_ids(stage) and not stage.fleet.reserved_ids
    if is_replaced:
        stage.add("b")
    stage.run(stage.config.failover_seconds)
    assert trial_ids(stage) == ["p"] * is_replaced
    assert is_replaced or suspect.outputs[-1].error.code == pb.Error.UNAVAILABLE


def test_a_reserved_worker_gets_its_suspect_and_nothing_else():
    desk = Desk("p", "d")
    suspect = desk.ask(text(3000), route=pb.ROUTE_DISAGGREGATED)
    assert suspect.plan.prefill == "p"
    desk.fleet.reserved_ids, suspect.ticket.trial_id = {"p"}, "p"
    desk.dispatcher.submit(suspect.ticket)
    other = desk.ask(text(3000, seed=1), route=pb.ROUTE_DISAGGREGATED)
    assert [(c.plan.prefill, c.plan.decode) for c in (suspect, other)] == [(None, "p"), (None, "d")]

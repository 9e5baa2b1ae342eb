import pytest

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Report
from router.request.retry_budget import FORGIVE_SECONDS
from tests.support.scripted import Stage, right_answer


@pytest.fixture
def stage():
    stage = Stage()
    for name in "abc":
        stage.add(name, weights="one")
    stage.add("p", "prefill", weights="one")
    return stage


def run_on(stage, name, seconds=1):
    stage.dispatcher.place(name)
    stage.run(seconds)


def drain(stage, name):
    stage.fleet.on_report(stage.workers[name].handle, Report(is_draining=True))


def test_request_that_kills_two_workers_is_not_tried_on_a_third(stage):
    client = stage.ask(50)
    for name in "ab":
        run_on(stage, name)
        stage.kill(name)
    stage.run(2)
    assert client.outputs[-1].error.message == "two workers failed while running this request"
    assert not stage.dispatcher.waiting


def test_request_is_suspect_after_a_death_and_not_after_a_drain(stage):
    stage.ask(50)
    run_on(stage, "a")
    drain(stage, "a")
    stage.run(1)
    assert not stage.dispatcher.waiting[0].is_suspect
    run_on(stage, "b")
    stage.kill("b")
    assert stage.dispatcher.waiting[0].is_suspect


def test_prefill_worker_counts_against_the_budget(stage):
    client = stage.ask()
    stage.dispatcher.place("a", prefill="p")
    stage.kill("p")
    assert stage.workers["a"].received("offer")[0].error
    stage.kill("a")
    stage.run(2)
    assert client.finish == pb.FINISH_ERROR


def test_workers_that_were_only_disconnected_do_not_count(stage):
    client = stage.ask(20)
    for name in "ab":
        run_on(stage, name)
        stage.kill(name)
    stage.add("a")
    stage.run(2)
    run_on(stage, "a", 10)
    assert client.tokens == right_answer(20)


def test_two_workers_on_one_lost_machine_count_once(stage):
    client = stage.ask(20)
    run_on(stage, "a")
    stage.run(8, frozen="ab")
    stage.kill("a")
    stage.dispatcher.place("b")
    stage.run(1, frozen="b")
    stage.kill("b")
    run_on(stage, "c", 10)
    assert client.tokens == right_answer(20)


@pytest.mark.parametrize("bystander", ["a", "c"], ids=["waiting decode worker", "source"])
def test_worker_that_was_not_computing_the_request_does_not_count(stage, bystander):
    client = stage.ask()
    stage.dispatcher.place("a", prefill="p", source="c")
    stage.kill(bystander)
    stage.kill("p")
    stage.run(2)
    assert client.finish != pb.FINISH_ERROR


def test_ranks_of_one_failure_domain_count_once(stage):
    client = stage.ask(50)
    for name in ("rank-0", "rank-1"):
        stage.add(name, domain="group")
        run_on(stage, name)
        stage.kill(name)
    run_on(stage, "a", 25)
    assert client.tokens == right_answer(50)


def test_long_answer_is_forgiven_an_old_death(stage):
    client = stage.ask(400)
    for name in "ab":
        run_on(stage, name, FORGIVE_SECONDS + 1)
        stage.kill(name)
    run_on(stage, "c", 100)
    assert client.tokens == right_answer(400)


def test_drains_never_spend_the_budget(stage):
    client = stage.ask(20)
    for name in "abc":
        run_on(stage, name)
        drain(stage, name)
        stage.kill(name)
    run_on(stage, "p", 10)
    assert client.tokens == right_answer(20)


def test_drain_waits_for_a_worker_of_the_same_weights():
    stage = Stage()
    old = stage.add("old", weights="one")
    stage.add("other", weights="two")
    client = stage.ask(20)
    run_on(stage, "old")
    drain(stage, "old")
    stage.run(1)
    assert not old.received("suspend") and not old.received("dismiss")
    stage.add("new", weights="one", layout="another")
    stage.run(0.5)
    run_on(stage, "new", 10)
    assert client.tokens == right_answer(20)
    assert len(old.received("suspend")) == 1 and old.received("dismiss")


def test_draining_worker_is_kept_until_its_snapshot_has_been_pulled(stage):
    stage.ask(20)
    run_on(stage, "a")
    drain(stage, "a")
    stage.run(0.5)
    stage.dispatcher.place("b", source="a")
    stage.run(2, frozen="b")
    assert not stage.workers["a"].received("dismiss")
    stage.run(1)
    assert stage.workers["a"].received("dismiss")


def test_new_request_is_refused_at_once_but_a_begun_one_waits(stage):
    fresh = stage.ask()
    stage.dispatcher.refuse()
    assert fresh.outputs[-1].error.code == pb.Error.UNAVAILABLE
    begun = stage.ask()
    run_on(stage, "a")
    stage.kill("a")
    while not begun.finish:
        stage.dispatcher.refuse()
        stage.run(0.5)
    assert stage.clock.now == pytest.approx(1 + stage.config.failover_seconds, abs=1)
    assert begun.outputs[-1].error.code == pb.Error.UNAVAILABLE


@pytest.mark.parametrize("does_return", [True, False])
def test_new_request_waits_a_moment_for_workers_that_were_just_lost(stage, does_return):
    for name in "abcp":
        stage.kill(name)
    client = stage.ask()
    for _ in range(1 if does_return else 5):
        stage.dispatcher.refuse()
        stage.run(0.5)
    if does_return:
        run_on(stage, stage.add("a").id, 3)
    assert client.finish == (pb.FINISH_LENGTH if does_return else pb.FINISH_ERROR)


@pytest.mark.parametrize("num_rounds", range(4), ids=["queued", "prefill", "handoff", "decode"])
def test_deadline_reaches_every_stage(stage, num_rounds):
    client = stage.ask(50, timeout_seconds=5)
    if num_rounds:
        stage.dispatcher.place("a", prefill="p")
        stage.run((num_rounds - 1) / 2)
    stage.tick(5)
    stage.run(0.5)
    assert client.outputs[-1].error.code == pb.Error.DEADLINE
    assert not stage.dispatcher.waiting
    assert not any(worker.attempts or worker.leases for worker in stage.workers.values())

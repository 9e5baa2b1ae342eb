import pytest

from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Export, Load, Report
from router.request.failed_pulls import MAX_FAILED_PULLS
from tests.support.scripted import STEP_TOKENS, Stage, right_answer

LONG = [1] * (STEP_TOKENS + 1)


@pytest.fixture
def stage():
    stage = Stage(stall_seconds=1000)
    for name in "ab":
        stage.add(name)
    for name in "pq":
        stage.add(name, "prefill")
    return stage


def fail_handoff(stage, decode="a", prefill="p"):
    stage.dispatcher.place(decode, prefill)
    worker = stage.workers[decode]
    worker.run()
    stage.workers[prefill].run()
    worker.end_pull(*worker.attempts, False)
    worker.run()


def test_decode_worker_computes_a_short_prompt_in_place_of_a_handoff(stage):
    client = stage.ask(prompt=LONG[1:])
    fail_handoff(stage)
    stage.run(3)
    assert client.tokens == right_answer(5) and not stage.dispatcher.waiting


def test_long_prompt_is_pulled_again_and_then_placed_on_other_workers(stage):
    client = stage.ask(prompt=LONG)
    fail_handoff(stage)
    assert not client.tokens and not stage.dispatcher.waiting[0].avoided
    fail_handoff(stage)
    assert stage.dispatcher.waiting[0].avoided == {"a", "p"}
    stage.dispatcher.place("b", "q")
    stage.run(4)
    assert client.tokens == right_answer(5)
    assert [o.reuse.miss_reason for o in client.outputs if o.HasField("reuse")] == ["pull_failed"]
    assert not any(worker.attempts or worker.leases for worker in stage.workers.values())


def test_request_is_answered_even_if_no_pull_ever_works(stage):
    client = stage.ask(prompt=LONG)
    for _ in range(MAX_FAILED_PULLS + 1):
        fail_handoff(stage)
    stage.run(3)
    assert client.tokens == right_answer(5)


@pytest.mark.parametrize("prefill", [None, "p"])
def test_request_whose_snapshot_was_just_evicted_is_placed_again_but_not_forever(stage, prefill):
    client = stage.ask(prompt=LONG)
    for _ in range(MAX_FAILED_PULLS):
        stage.dispatcher.place("a", prefill, min_resumed_tokens=1)
        stage.run(2)
        (ticket,) = stage.dispatcher.waiting
        assert not (ticket.avoided or ticket.is_suspect or client.tokens)
        assert not any(worker.attempts or worker.leases for worker in stage.workers.values())
    stage.dispatcher.place("a", prefill, min_resumed_tokens=1)
    stage.run(4)
    assert client.tokens == right_answer(5)


def test_long_prompt_gets_a_second_prefill_worker_but_cannot_kill_a_third(stage):
    client = stage.ask(prompt=LONG)
    stage.dispatcher.place("a", "p")
    stage.kill("p")
    stage.run(0.5)
    assert not stage.dispatcher.waiting[0].is_suspect
    stage.dispatcher.place("a", "q")
    stage.kill("q")
    stage.run(3)
    assert client.finish == pb.FINISH_ERROR and not client.tokens


def test_lease_is_renewed_until_its_receiver_is_lost(stage):
    stage.ask()
    stage.dispatcher.place("a", "p")
    stage.run(95, frozen="a")
    assert len(stage.workers["p"].received("renew")) == 9
    stage.kill("a")
    stage.run(60)
    assert len(stage.workers["p"].received("renew")) == 9 and not stage.workers["p"].leases


@pytest.mark.parametrize(("num_running", "is_renewed"), [(0, False), (1, True)])
def test_lease_between_workers_that_may_wait_for_each_other_runs_out(
    stage, num_running, is_renewed
):
    stage.ask()
    stage.dispatcher.place("a", "p")
    stage.workers["p"].handle.load = Load(num_waiting=1)
    stage.workers["a"].handle.load = Load(num_waiting=1, num_running=num_running)
    stage.tick(10)
    assert bool(stage.workers["p"].received("renew")) == is_renewed


def test_sources_hear_what_rows_are_held_and_then_which_are_not(stage):
    stage.ask(prompt=LONG)
    stage.dispatcher.place("a", "p", source="b", rows=(64, 128))
    decode, source, prefill = (stage.workers[name] for name in "abp")
    (export,), (submit,) = source.received("export"), prefill.received("submit")
    assert (export.num_held_rows, submit.num_held_rows) == (64, 128)
    decode.reports.append(Report(wanted_rows=[wanted := Export(lease_id=submit.export_lease_id)]))
    decode.report()
    assert (prefill.received("offer_earlier"), source.received("offer_earlier")) == ([wanted], [])

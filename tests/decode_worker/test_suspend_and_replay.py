import pytest

from cluster_api.keys import PrefixKeys, pack_tokens
from cluster_api.proto import generation_pb2 as pb
from decode_worker.roles import load_roles
from engine_host.attempts import EngineAttempts
from engine_host.roles import PreparedRequest
from engine_host.session import RouterSession
from engine_host.traces import AttemptArrival
from kv_transfer.scheduler.request_state import RequestSnapshotState
from kv_transfer.scheduler.retention import Reason
from tests.support.fake_engine import FakeEngine, new_request

PROMPT = list(range(100))


def streaming(max_tokens=50):
    engine, session = FakeEngine(), RouterSession(lambda report: None)
    attempts, request = EngineAttempts(engine), new_request("a", PROMPT, max_tokens)
    state, arrival = (
        RequestSnapshotState(PrefixKeys(pack_tokens(PROMPT))),
        AttemptArrival("", "", 0),
    )
    attempts.submit(
        session, PreparedRequest(request, state, load_roles(engine).decode, b"", arrival)
    )
    return engine, attempts, request, session.report


def test_an_attempt_that_has_not_answered_is_suspended_at_once():
    engine, attempts, _, report = streaming()
    attempts.suspend("a")
    assert [output.finish for output in report.outputs] == [pb.FINISH_SUSPENDED]
    assert not engine.snapshots.states


@pytest.mark.parametrize("max_tokens, finish", [(50, pb.FINISH_SUSPENDED), (2, pb.FINISH_LENGTH)])
def test_a_suspended_stream_says_so_unless_it_reached_its_own_limit(max_tokens, finish):
    engine, attempts, request, report = streaming(max_tokens)
    engine.compute(request)
    attempts.deliver(pb.Output(request_id="a", token_ids=[1]))
    for _ in range(2):
        attempts.suspend("a")
    engine.answer(request, [1, 2])
    attempts.deliver(pb.Output(request_id="a", token_ids=[2], finish=pb.FINISH_LENGTH))
    assert (engine.stopped, report.outputs[-1].finish) == (["a"], finish)
    assert engine.parked() == [(101, "answer_end")]


@pytest.fixture
def answered():
    engine = FakeEngine(is_speculating=True)
    load_roles(engine)
    request = engine.add("a", PROMPT, cuts={99: Reason.PROMPT_END})
    engine.compute(request)
    engine.answer(request, [1, 2, 3, 4])
    return engine, engine.observers[0]


def test_a_replay_waits_for_spare_memory_and_then_parks_the_answers_end(answered):
    engine, replayer = answered
    for engine.tables.has_room in (False, True):
        assert not engine.snapshots.states
        replayer.before_schedule()
    (request,) = map(engine.snapshots.get_request, engine.snapshots.states)
    assert engine.compute(request) == [4]
    engine.answer(request, [4])
    assert engine.parked() == [(99, "prompt_end"), (103, "answer_end")]
    assert not replayer.has_work


@pytest.mark.parametrize("has_started", [True, False])
def test_the_next_turn_takes_the_place_of_a_replay(answered, has_started):
    engine, replayer = answered
    if has_started:
        replayer.before_schedule()
    engine.add("next", [*PROMPT, 1, 2, 3, 4, 5])
    assert (list(engine.snapshots.states), replayer.has_work) == (["next"], False)

import pytest

from cluster_api.keys import PrefixKeys, pack_tokens
from decode_worker.roles import load_roles
from engine_host.attempts import EngineAttempts
from engine_host.roles import PreparedRequest
from engine_host.session import RouterSession
from engine_host.traces import AttemptArrival
from kv_transfer.scheduler.request_state import RequestSnapshotState
from kv_transfer.scheduler.retention import Reason
from tests.support.fake_engine import FakeEngine, new_request

PROMPT = list(range(300))


@pytest.mark.parametrize("tier", ["cache", "host"])
@pytest.mark.parametrize(("least", "declined"), [(0, []), (200, []), (201, ["a"])])
def test_an_attempt_is_declined_if_neither_tier_has_what_the_router_counted_on(
    tier, least, declined
):
    engine, session = FakeEngine(), RouterSession(lambda report: None)
    keys, snapshots = PrefixKeys(pack_tokens(PROMPT)), engine.snapshots
    cache = snapshots.cache if tier == "cache" else snapshots.host.cache
    cache.park(keys, 200, ([1, 2, 3, 4], [5]), Reason.ANSWER_END)
    request, state = new_request("a", PROMPT, 5), RequestSnapshotState(keys)
    role, attempts = load_roles(engine).decode, EngineAttempts(engine)
    attempts.submit(
        session, PreparedRequest(request, state, role, b"", AttemptArrival("", "", 0), least)
    )
    assert session.report.declined == declined
    assert attempts.of_session(session) == list(snapshots.states) == ([] if declined else ["a"])

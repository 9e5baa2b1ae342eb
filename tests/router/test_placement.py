import pytest

from cluster_api.config.admission import AdmissionConfig
from cluster_api.proto.generation_pb2 import ROUTE_AUTO, ROUTE_DISAGGREGATED, ROUTE_LOCAL
from router.cost.model import Speed, TransferCost
from router.placement import place
from router.prefix.index import POOL_PREFIX, Resumable
from router.scheduling.types import PlacementRequest, WorkerView

K3 = {
    "group": "g",
    "speed": Speed(0.01, 5e-5, 1.8e-10, 3e-4, 4.6e-9),
    "peer": TransferCost(0.005, 1 / 25e9),
    "pool": TransferCost(0.01, 1 / 12e9),
    "row_bytes": 27_648,
    "state_bytes": 449_372_160,
    "step_tokens": 8192,
    "max_running": 64,
}
POOL = POOL_PREFIX + "g"
BUSY = {"num_streams": 40, "stream_seconds": 0.03}
SWAMPED = {"num_prefills": 8, "backlog_seconds": 30.0}
SLOW_LINK = {"peer": TransferCost(0.005, 1 / 1e7)}


def plan_for(workers, num_tokens, held=(), route=ROUTE_AUTO, sources=(), rows=(), **config):
    def view(name, fields):
        return WorkerView(name, "prefill" if name[0] == "p" else "decode", **K3 | fields)

    resumable = {holder: Resumable(length, b"k") for holder, length in dict(held).items()}
    need = PlacementRequest(num_tokens, 300, route, resumable, dict(rows))
    views = [view(*worker) for worker in workers.items()]
    return place(views, need, AdmissionConfig(**config), [view(name, {}) for name in sources])


def outline(plan):
    return plan.prefill, plan.decode, plan.source and plan.source.holder, plan.num_cached_tokens


CASES = {
    "a cold prompt goes to a prefill worker": ({"p": {}, "d": {}}, {}, ("p", "d", None, 0)),
    "a small step stays with its session": (
        {"p": {}, "d0": {}, "d1": {"num_streams": 2, "stream_seconds": 0.002}},
        {"d1": 99_400, "p": 20_000},
        (None, "d1", None, 99_400),
    ),
    "a large step beside many streams pulls the session to a prefill worker": (
        {"p": {}, "d": BUSY},
        {"d": 80_000},
        ("p", "d", "d", 80_000),
    ),
    "the prefill worker that holds the prefix is preferred": (
        {"p0": {}, "p1": {}, "d": BUSY},
        {"p1": 50_000},
        ("p1", "d", None, 50_000),
    ),
    "unless it is swamped, when another pulls from it": (
        {"p0": {}, "p1": SWAMPED, "d": BUSY},
        {"p1": 50_000},
        ("p0", "d", "p1", 50_000),
    ),
    "the pool serves when it has more than any peer": (
        {"p": {}, "d": BUSY},
        {POOL: 60_000, "d": 1000},
        ("p", "d", POOL, 60_000),
    ),
    "a peer is trusted before the pool": (
        {"p": {}, "d": BUSY},
        {POOL: 60_000, "d": 60_000},
        ("p", "d", "d", 60_000),
    ),
    "computing afresh beats a link that is far slower": (
        {"d0": SLOW_LINK, "d1": {"num_streams": 64}},
        {"d1": 90_000},
        (None, "d0", None, 0),
    ),
    "a session leaves a decode worker that has no memory": (
        {"d0": {}, "d1": {"num_streams": 1, "free_bytes": 1e9}},
        {"d1": 99_400},
        (None, "d0", "d1", 99_400),
    ),
    "an idle decode worker takes what swamped prefill workers would delay": (
        {"p": SWAMPED, "d": {}},
        {},
        (None, "d", None, 0),
    ),
    "a whole snapshot goes straight to a decode worker": (
        {"p": {}, "d": {}},
        {POOL: 99_999},
        (None, "d", POOL, 99_999),
    ),
    "workers of different layouts never pair": (
        {"p": {"group": "other"}, "d": {}},
        {"p": 50_000},
        (None, "d", None, 0),
    ),
    "a worker whose context is too short is left out": (
        {"d0": {"max_tokens": 100_000}, "d1": BUSY},
        {},
        (None, "d1", None, 0),
    ),
    "with no decode worker, a prefill worker answers": ({"p": {}}, {}, (None, "p", None, 0)),
}


@pytest.mark.parametrize(("workers", "held", "expected"), CASES.values(), ids=CASES)
def test_the_cheapest_way_is_chosen(workers, held, expected):
    assert outline(plan_for(workers, 100_000, held)) == expected


@pytest.mark.parametrize("held", [0, 1, 998, 999])
@pytest.mark.parametrize("holder", ["p", "d", POOL])
@pytest.mark.parametrize("route", [ROUTE_LOCAL, ROUTE_DISAGGREGATED])
def test_a_forced_route_is_obeyed_and_its_pull_leaves_a_token_to_compute(route, holder, held):
    plan = plan_for({"p": {}, "d": {}}, 1000, {holder: held} if held else {}, route)
    assert plan.prefill == (None if route == ROUTE_LOCAL else "p")
    assert "forced" in plan.reason
    assert not plan.source or plan.source.snapshot.num_tokens < 1000 - bool(plan.prefill)


@pytest.mark.parametrize(("workers", "size"), [({"d": {}}, 1000), ({"p": {}, "d": {}}, 1)])
def test_a_route_that_cannot_be_taken_falls_back_and_says_so(workers, size):
    plan = plan_for(workers, size, route=ROUTE_DISAGGREGATED)
    assert plan.prefill is None and "no prefill worker can take it" in plan.reason


@pytest.mark.parametrize("num_answer_tokens", [12, 900])
def test_a_prefill_worker_pulls_the_last_answer_even_if_computing_it_were_a_little_faster(
    num_answer_tokens,
):
    tcp = {"peer": TransferCost(0.006, 3.6e-9), "state_bytes": 39_000_000, "row_bytes": 2304}
    held = {"p": 20_000, "d": 20_000 + num_answer_tokens}
    plan = plan_for({"p": tcp, "d": tcp}, 22_000, held, ROUTE_DISAGGREGATED)
    assert outline(plan) == ("p", "d", "d", held["d"])


def test_a_draining_worker_is_a_source_and_never_a_target():
    plan = plan_for({"p": {}, "d": {}}, 50_000, {"d-old": 49_999}, sources=["d-old"])
    assert outline(plan) == (None, "d", "d-old", 49_999)


@pytest.mark.parametrize(("state_bytes", "expected"), [(0, 9600), (449_372_160, 0)])
def test_rows_alone_count_only_for_a_model_without_a_recurrent_state(state_bytes, expected):
    plan = plan_for({"d": {"state_bytes": state_bytes}}, 10_000, rows={"d": 9600})
    assert plan.num_cached_tokens == expected


def test_the_inter_token_target_limits_a_decode_worker():
    assert plan_for({"d": BUSY}, 1000, inter_token_seconds=0.05).can_start
    assert not plan_for({"d": BUSY}, 1000, inter_token_seconds=0.04).can_start
    assert not plan_for({"d": BUSY}, 100_000, inter_token_seconds=0.05).can_start
    assert plan_for({"d": {}}, 100_000, inter_token_seconds=0.001).can_start


def test_the_reason_gives_the_path_the_margin_and_the_reuse():
    reason = plan_for({"p": {}, "d": BUSY}, 100_000, {"d": 95_000}).reason
    assert reason.startswith("disaggregated (") and "s cheaper than local" in reason
    assert "p pulls 95000 tokens from d and computes 5000" in reason


def test_a_snapshot_in_a_host_tier_costs_its_reload_and_is_named():
    views = [WorkerView(name, "decode", **K3) for name in ("d0", "d1")]

    def plan(*on_host):
        held = dict.fromkeys(("d0", "d1"), Resumable(100_000, b"k"))
        need = PlacementRequest(100_500, 300, ROUTE_AUTO, held, on_host=on_host)
        return place(views, need, AdmissionConfig())

    assert (plan("d0").decode, plan("d1").decode) == ("d1", "d0")
    reloaded, parked = plan("d0", "d1"), plan()
    assert 0.06 < reloaded.first_token_seconds - parked.first_token_seconds < 0.3
    assert "host tier" in reloaded.reason
    assert "host tier" not in parked.reason


def test_a_plan_says_which_rows_need_no_offer():
    held = {"d": 99_400, "p": 20_000}
    plan = plan_for({"p": {}, "d": {}}, 130_000, held, ROUTE_DISAGGREGATED)
    assert (plan.source.holder, plan.num_first_rows, plan.num_decode_rows) == ("d", 20_000, 99_400)


@pytest.mark.parametrize(
    ("held", "least"),
    [
        ({"p": 60_000, "d": 60_000}, 60_000 - 2048),
        ({"p": 60_000, POOL: 30_000}, 30_000 - 2048),
        ({"p": 60_000}, 0),
        ({"d": 60_000}, 0),
    ],
)
def test_a_worker_may_decline_only_if_another_holder_has_what_it_lost(held, least):
    plan = plan_for({"p": {}, "d": BUSY}, 90_000, held)
    assert (plan.prefill, plan.min_resumed_tokens) == ("p", least)

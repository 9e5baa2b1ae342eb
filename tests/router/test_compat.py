"""Programs written against version 0.1, with its import paths and its order of fields."""

from router.dispatch import Dispatcher, Ticket
from router.fleet import Fleet, Worker
from router.index import POOL_PREFIX, Resumable
from router.plans import Need, WorkerView

from cluster_api.config import Config
from cluster_api.config.admission import AdmissionConfig
from cluster_api.keys import pack_tokens
from cluster_api.proto.generation_pb2 import ROUTE_LOCAL, GenerateRequest
from cluster_api.proto.worker_pb2 import Hello, Report
from router.cost import Link, Speed
from router.placement import Plan, Source, place

SPEED, LINK = Speed(0.01, 5e-5, 1.8e-10, 3e-4, 4.6e-9, 0.0), Link(0.005, 1e-10)


def test_a_worker_view_takes_its_fields_in_the_released_order():
    names = (
        "id role group speed peer pool row_bytes state_bytes num_ranks max_tokens max_running "
        "step_tokens is_measured slowdown num_prefills backlog_seconds num_streams stream_seconds "
        "prefill_share busy_share free_bytes pressure"
    )
    view = WorkerView(*names.split())
    assert [getattr(view, name) for name in names.split()] == names.split()


def test_place_takes_and_returns_the_released_types():
    held = Resumable(90_000, b"k")
    need = Need(100_000, 300, ROUTE_LOCAL, {POOL_PREFIX + "g": held}, {}, 0)
    view = WorkerView("d", "decode", "g", SPEED, LINK, LINK, 27_648, 449_372_160)
    plan = place(workers=[view], need=need, config=AdmissionConfig(), sources=())
    assert isinstance(plan, Plan)
    assert (plan.decode, plan.source) == ("d", Source(POOL_PREFIX + "g", held))


def test_a_dispatcher_places_on_a_released_fleet():
    fleet, plans, refusals = Fleet(), [], []
    dispatcher = Dispatcher(Config(), fleet)
    fleet.join(worker := Worker("d:1", Hello(worker_id="d", role="decode"), [].append))
    fleet.on_report(worker, Report(hello=worker.hello))
    request = GenerateRequest(packed_token_ids=pack_tokens([1, 2, 3]))
    dispatcher.submit(Ticket(request, plans.append, refusals.append))
    assert ([plan.decode for plan in plans], refusals) == (["d"], [])
    assert dispatcher.survey.views() == dispatcher.loads()
    assert len(dispatcher.loads()[0].speed) == len(SPEED) == len(Speed._fields) == 6
    fleet.condemn(worker, "a fault")
    assert dispatcher.loads() == []

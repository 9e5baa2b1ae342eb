from cluster_api.config import Config
from cluster_api.proto.roster_pb2 import ComponentStatus
from cluster_api.proto.worker_pb2 import Hello, Report
from router.observe.roster import Roster, read_stores
from router.workers.fleet import Fleet, WorkerHandle


def test_routers_hear_of_each_other_and_of_gateways_until_those_fall_silent():
    now, sent, fleets = 0, [], [Fleet(), Fleet()]
    for fleet in fleets:
        for name in "abc":
            fleet.join(WorkerHandle(name, Hello(worker_id=name), sent.append))
    one, other = (
        Roster(Config(router={"port": port}), fleet, f"url{port}", lambda: 0, lambda: now)
        for port, fleet in enumerate(fleets, 1)
    )
    one.greet(ComponentStatus(role="gateway", address="g:1", metrics_url="g"))
    one.call_roll()
    assert len(sent) == 2  # however many workers there are
    for command in sent:
        fleets[1].on_report(fleets[1].workers["a"], Report(roll_calls=[command.roll_call]))
    assert [each.address for each in other.components()] == ["127.0.0.1:2", "127.0.0.1:1", "g:1"]
    now = 11
    assert (one.components(), other.components()) == ([one.own], [other.own])


def test_a_store_that_has_left_is_not_listed():
    lines = [
        "master_allocated_bytes 5",
        "master_total_capacity_bytes 64",
        'segment_allocated_bytes{segment="a:1"} 5',
        'segment_total_capacity_bytes{segment="a:1"} 64',
        'segment_total_capacity_bytes{segment="b:1"} 0',
    ]
    found = [(s.role, s.address, s.used_bytes, s.capacity_bytes) for s in read_stores("m:1", lines)]
    assert found == [("master", "m:1", 5, 64), ("store", "a:1", 5, 64)]

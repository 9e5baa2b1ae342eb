import pytest

from cluster_api.proto.worker_pb2 import Hello, Load, Step
from router.autoscale.demand import DemandMeter, Intake, Reading, ScalingTargets, StepTally

TARGETS = ScalingTargets(first_token_seconds=2, inter_token_seconds=0.05)
PREFILL, DECODE = Hello(role="prefill", max_running=32), Hello(role="decode", max_running=100)


def settled(hello, load, steps=(), earlier=(), num_ranks=1, num_refused=0, num_queued=0):
    """The demand after two minutes in which every second is the same."""
    meter, tallies = DemandMeter(TARGETS, 10), [StepTally() for _ in range(num_ranks)]
    for each_second in [earlier, *[steps] * 120]:
        for tally in tallies:
            for step in each_second:
                tally.add(step, TARGETS.inter_token_seconds)
        readings = [Reading(hello, load, tally, num_ranks) for tally in tallies]
        demand = meter.update(readings, 1, Intake(10, num_refused, num_queued))[hello.role]
    return round(demand.num_workers, 2), demand.signal


def decoding(num_streams, seconds):
    return [Step(num_decodes=num_streams, seconds=seconds)] * round(1 / seconds)


CHUNK = Step(num_prefill_tokens=5000, seconds=0.5)


@pytest.mark.parametrize(
    ("load", "steps", "expected"),
    [
        (Load(), [CHUNK], (0.5, "compute")),
        (Load(num_waiting=9, num_pending_prefill_tokens=60_000), [CHUNK] * 2, (3, "backlog")),
        (Load(num_running=1, num_pending_prefill_tokens=10**6), [CHUNK], (1, "backlog")),
    ],
)
def test_prefill_demand(load, steps, expected):
    assert settled(PREFILL, load, steps) == expected


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        (Load(num_running=40), (0.4, "streams")),
        (Load(num_running=40, num_waiting=90), (0.4, "streams")),
        (Load(num_running=100, num_waiting=90), (1.9, "streams")),
        (Load(num_running=4, used_bytes=9, parked_bytes=1, capacity_bytes=10), (0.9, "memory")),
    ],
)
def test_decode_demand(load, expected):
    assert settled(DECODE, load) == expected


def test_only_the_slowness_that_more_workers_can_cure_counts():
    alone, load = decoding(1, 0.025), Load(num_running=10)
    assert settled(DECODE, load, decoding(10, 0.1), alone) == (3, "inter_token")
    assert settled(DECODE, Load(num_running=1), alone) == (0.01, "streams")
    # The target is out of reach even for one stream.
    assert settled(DECODE, load, decoding(10, 0.1), decoding(1, 0.06)) == (0.1, "streams")


def test_a_data_parallel_group_counts_as_one_worker():
    assert settled(DECODE, Load(num_running=50), num_ranks=16) == (0.5, "streams")


@pytest.mark.parametrize(("num_refused", "expected"), [(2, 1.0), (10, 1.6)])
def test_refused_requests_count_up_to_double(num_refused, expected):
    assert settled(DECODE, Load(num_running=80), num_refused=num_refused)[0] == expected


@pytest.mark.parametrize(("num_queued", "expected"), [(20, 1.0), (1000, 1.6)])
def test_queued_requests_count_up_to_double(num_queued, expected):
    assert settled(DECODE, Load(num_running=80), num_queued=num_queued)[0] == expected

"""The router's own code over modelled workers, at K3's sizes."""

from collections import Counter

import pytest

from baton.bench.workload import Session, TextSpan, WorkloadTurn, synthetic_sessions
from baton.simulation.cluster import ClusterSetup, SimulatedCluster
from baton.simulation.hardware import Hardware, Machine
from baton.simulation.policies import Policy
from baton.simulation.replay import SimulatedClient, make_clients, replay
from baton.simulation.results import SimulationTargets, summarise
from cluster_api.config import Config
from cluster_api.config.admission import AdmissionConfig
from cluster_api.config.worker import DecodeConfig

TARGETS = SimulationTargets(first_token_seconds=2.0, inter_token_seconds=float("inf"))


def run(sessions, *shape, ramp_seconds=0, **setup):
    cluster = SimulatedCluster(ClusterSetup(*shape, **setup))
    return replay(cluster, make_clients(sessions, len(sessions), ramp_seconds))


def cold(rate, seconds, tenant="", num_tokens=4000):
    """Unrelated prompts at a steady rate."""
    turn = WorkloadTurn((TextSpan(0, num_tokens),), TextSpan(1, 4))
    starts = (number / rate for number in range(round(rate * seconds)))
    return [SimulatedClient(Session("", (turn,), at), f"{tenant}{at}", tenant) for at in starts]


def with_target(num_prefill=0):
    config = Config(admission=AdmissionConfig(first_token_seconds=TARGETS.first_token_seconds))
    return SimulatedCluster(ClusterSetup(num_prefill, 1, config=config))


def test_one_request_takes_what_the_hardware_says():
    machine = Machine(
        prefill_token_seconds=1e-3, prefill_pair_seconds=0, decode_seconds=0, decode_pair_seconds=0
    )
    hardware = Hardware(decode=machine, frontend_seconds=0.5)
    session = Session("", (WorkloadTurn((TextSpan(0, 1001),), TextSpan(1, 11)),))
    (outcome,) = run([session], 0, 1, hardware=hardware, policy=Policy.STICKY)
    assert outcome.first_token_seconds == pytest.approx(1.001 + 0.01 + 0.5)
    assert outcome.inter_token_seconds == pytest.approx(0.01)


@pytest.mark.parametrize(
    ("shares_device", "launch_seconds", "slowdown"), [(False, 0, 1), (True, 0, 2), (True, 1, 1)]
)
def test_workers_on_one_gpu_slow_each_other_unless_their_steps_are_mostly_launch(
    shares_device, launch_seconds, slowdown
):
    machine = Machine(launch_seconds=launch_seconds)
    hardware = Hardware(decode=machine, shares_device=shares_device)
    sessions = [
        Session("", (WorkloadTurn((TextSpan(i, 80_000),), TextSpan(9, 1)),)) for i in range(2)
    ]
    alone, both = (run(sessions[:n], 0, 2, hardware=hardware, policy=Policy.STICKY) for n in (1, 2))
    expected = slowdown * alone[0].first_token_seconds
    assert both[0].first_token_seconds == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("share", [0.25, 0.5])
def test_a_stream_keeps_the_share_of_time_that_the_step_policy_gives_it(share):
    stream = Session("", (WorkloadTurn((TextSpan(0, 100),), TextSpan(1, 2000)),))
    prompt = Session(
        "", (WorkloadTurn((TextSpan(2, 900_000),), TextSpan(3, 1)),), start_seconds=0.1
    )
    config = Config(decode=DecodeConfig(prefill_share=share))
    (alone,), (beside, _) = (run(s, 0, 1, config=config) for s in ([stream], [stream, prompt]))
    expected = alone.inter_token_seconds / (1 - share)
    assert beside.inter_token_seconds == pytest.approx(expected, rel=0.1)


def test_a_handoff_moves_the_state_and_only_the_rows_that_are_missing():
    first, second = run(synthetic_sessions(1, 2), 1, 1, policy=Policy.STICKY)
    assert first.moved_bytes == 449_372_160 + 29_999 * 27_648
    assert second.moved_bytes == 449_372_160 + 2_048 * 27_648


def test_agents_compute_nearly_the_ideal_and_less_than_under_other_policies():
    sessions = synthetic_sessions(7, 4, num_output_tokens=400)
    figures = {
        policy: summarise(run(sessions, 2, 3, ramp_seconds=20, policy=policy), TARGETS)
        for policy in Policy
    }
    ours = figures.pop(Policy.BATON)
    assert ours.computed_over_ideal < 1.05 and ours.predicted_share == 1
    for theirs in figures.values():
        assert theirs.computed_over_ideal > ours.computed_over_ideal
        assert theirs.first_token_seconds.p90 > ours.first_token_seconds.p90
    assert figures[Policy.ATTENTION_ONLY].predicted_share < 1


@pytest.mark.parametrize(("pool_bytes", "is_reused"), [(0, False), (10**12, True)])
def test_an_evicted_session_comes_back_from_the_pool(pool_bytes, is_reused):
    hardware = Hardware(decode=Machine(capacity_bytes=10**9, host_bytes=0))
    sessions = synthetic_sessions(3, 2, 1, 20_000, 100, 10, think_seconds=60)
    outcomes = run(sessions, 0, 1, pool_bytes, ramp_seconds=30, hardware=hardware)
    assert (outcomes[3].num_cached_tokens == 20_010) == is_reused
    assert outcomes[3].num_cached_tokens == outcomes[3].placement.num_predicted_cached_tokens


@pytest.mark.parametrize("num_prefill", [0, 1])
def test_an_evicted_session_comes_back_from_the_host_tier_in_the_time_of_its_bytes(num_prefill):
    sessions = synthetic_sessions(3, 2, 1, 20_000, 100, 10, think_seconds=60)

    def fourth_turn(**sizes):
        machine = Machine(reload_byte_seconds=2e-10, **sizes)
        hardware = Hardware(prefill=machine, decode=machine)
        return run(sessions, num_prefill, 1, ramp_seconds=30, hardware=hardware)[3]

    kept, reloaded = fourth_turn(), fourth_turn(capacity_bytes=10**9)
    assert reloaded.num_cached_tokens == reloaded.placement.num_predicted_cached_tokens == 20_010
    assert "host tier" in reloaded.placement.reason and "host tier" not in kept.placement.reason
    added = reloaded.first_token_seconds - kept.first_token_seconds
    assert added == pytest.approx(0.01 + (20_010 * 27_648 + 56e6) * 2e-10, abs=0.02)
    assert fourth_turn(capacity_bytes=10**9, host_bytes=10**8).num_cached_tokens < 20_000


def test_a_turn_whose_pool_entry_was_evicted_computes_it_again():
    hardware = Hardware(decode=Machine(capacity_bytes=10**9, host_bytes=0))
    sessions = synthetic_sessions(3, 2, 1, 20_000, 100, 10, think_seconds=60)
    outcomes = run(sessions, 0, 1, 2 * 10**9, ramp_seconds=30, hardware=hardware)
    assert outcomes[3].placement.num_predicted_cached_tokens == outcomes[3].num_cached_tokens
    assert outcomes[3].num_cached_tokens < 20_000 and outcomes[3].ended_at < float("inf")


def test_a_prompt_that_the_decode_worker_holds_needs_no_handoff():
    turn = WorkloadTurn((TextSpan(0, 30_000),), TextSpan(1, 4))
    _, again = run([Session("", (turn, turn))], 1, 1, policy=Policy.STICKY)
    assert (again.num_cached_tokens, again.moved_bytes) == (29_999, 0)


@pytest.mark.parametrize("state_bytes", [0, 449_372_160])
@pytest.mark.parametrize("policy", Policy)
def test_under_eviction_every_request_ends_and_gives_its_memory_back(policy, state_bytes):
    machine = Machine(capacity_bytes=3 * 10**9, state_bytes=state_bytes)
    hardware = Hardware(prefill=machine, decode=machine)
    cluster = SimulatedCluster(ClusterSetup(2, 2, 8 * 10**9, policy, hardware))
    outcomes = replay(cluster, make_clients(synthetic_sessions(12, 3, num_output_tokens=20), 12, 5))
    assert len(outcomes) == 36 and all(o.first_token_at < float("inf") for o in outcomes)
    for worker in cluster.workers:
        assert not worker.engine.jobs and worker.memory.used_bytes == 0
        assert 0 < worker.memory.parked_bytes <= machine.capacity_bytes


def test_a_state_that_saves_much_outlasts_newer_ones_that_save_little():
    """Evicting the oldest would lose the long session."""
    first, second = synthetic_sessions(1, 2, think_seconds=100)[0].turns
    small = WorkloadTurn((TextSpan(0, 97),), TextSpan(1, 4))
    others = [SimulatedClient(Session("", (small,), 30 + n), str(n)) for n in range(8)]
    hardware = Hardware(decode=Machine(capacity_bytes=16 * 10**8, host_bytes=0))
    cluster = SimulatedCluster(ClusterSetup(0, 1, hardware=hardware))
    *_, last = replay(cluster, [SimulatedClient(Session("", (first, second))), *others])
    assert last.num_cached_tokens > 0.99 * first.num_prompt_tokens


def test_64_sessions_with_one_prefix_spread_over_the_prefill_workers_and_compute_it_once():
    outcomes = run(synthetic_sessions(64, 1, num_output_tokens=20), 4, 4)
    placements = [outcome.placement for outcome in outcomes]
    counts = Counter(p.prefill_worker for p in placements if p.prefill_worker != p.decode_worker)
    assert len(counts) == 4 and max(counts.values()) <= 0.4 * counts.total()
    assert sum(outcome.num_cached_tokens < 19_968 for outcome in outcomes) == 1


@pytest.mark.parametrize("num_prefill", [0, 1])
def test_at_three_times_capacity_goodput_holds_and_refusals_come_at_once(num_prefill):
    capacity = 4.7 * (1 + num_prefill)
    peak, over = (replay(with_target(num_prefill), cold(n * capacity, 30)) for n in (1, 3))
    assert summarise(over, TARGETS).goodput > 0.9 * summarise(peak, TARGETS).goodput
    refused = [outcome for outcome in over if outcome.error]
    assert len(refused) > len(over) / 2 and not any(outcome.placement for outcome in refused)
    assert sum(o.ended_at == o.sent_at for o in refused) > 0.8 * len(refused)


@pytest.mark.parametrize("num_tokens", [4000, 8000])
def test_one_tenants_flood_leaves_another_its_share(num_tokens):
    capacity = 19_000 / num_tokens
    flood = cold(3 * capacity, 20, "flood", num_tokens)
    outcomes = replay(with_target(), flood + cold(0.3 * capacity, 20, "quiet", num_tokens))
    quiet = [outcome for outcome in outcomes if outcome.tenant == "quiet"]
    assert not any(outcome.error for outcome in quiet)
    assert summarise(quiet, TARGETS).attainment > 0.9

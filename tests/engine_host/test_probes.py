import pytest

from cluster_api.proto.generation_pb2 import Logprobs, Output
from cluster_api.proto.worker_pb2 import Hello
from engine_host.probes import canary_probe, measure_canary, warm_up_rounds
from engine_host.watchdog import is_working

MODEL, TRITON = "/x/torch/nn/modules/module.py", "/x/triton/compiler/compiler.py"


@pytest.mark.parametrize("is_cpu", [True, False])
@pytest.mark.parametrize("max_tokens", [32, 4096, 1 << 20])
def test_every_probe_fits_the_context(is_cpu, max_tokens):
    hello = Hello(max_tokens=max_tokens, block_size=5760, max_step_tokens=16384)
    probes = [each for batch in warm_up_rounds(hello, is_cpu) for each in batch]
    for request in (each.request for each in [*probes, canary_probe(hello, 20)]):
        assert len(request.packed_token_ids) // 4 + request.sampling.max_tokens <= max_tokens
    assert any(each.export_lease_id for each in probes)


def test_canary_is_the_same_everywhere_and_never_cached():
    first, second = (canary_probe(Hello(max_tokens=n), 20).request for n in (2048, 4096))
    assert first.packed_token_ids == second.packed_token_ids
    assert first.cache_salt != second.cache_salt


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([(TRITON, 1, 1)], [(TRITON, 1, 1)], True),
        ([(MODEL, 1, 1)], [(MODEL, 2, 1)], True),
        ([(MODEL, 1, 1)], [(MODEL, 1, 1)], False),
        ([("/x/shm_broadcast.py", 1, 1)], [("/x/shm_broadcast.py", 2, 1)], False),
    ],
    ids=["compiling", "a long forward pass", "a hung kernel", "polling a hung rank"],
)
def test_only_real_work_counts_as_progress(before, after, expected):
    assert is_working(before, after) == expected


@pytest.mark.parametrize(
    ("shifts", "is_repeatable", "noise"),
    [
        ([0, 0, 0, 0, 0, 0, 0, 0], True, 0),
        ([0, 0, 0, 0.25, 0, 0.5, 0.75, 0], True, 0.5),
        ([0, 0, 0.25, 0, 0, 0, 0, 0], False, 0.25),
    ],
)
def test_canary_noise_comes_from_the_runs_that_round_another_way(shifts, is_repeatable, noise):
    def run_round(probes):
        steps = (Logprobs(token_ids=[1], values=[-1 - shifts.pop(0)]) for _ in probes)
        return [Output(request_id=probe.attempt_id, logprobs=[next(steps)]) for probe in probes]

    first = measure_canary(lambda: canary_probe(Hello(max_tokens=2048), 20), run_round)
    assert (first.steps[0].values, first.is_repeatable, first.noise) == ([-1], is_repeatable, noise)

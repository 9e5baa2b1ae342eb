import math
import random

import pytest

from baton.verify.cases import PULL_FAILED, CaseResult, PathResult
from baton.verify.verdicts import judge_by_noise, judge_by_tolerance
from cluster_api.logprobs import Difference

LENGTHS = [1, 65, 129]


def cluster(multiple=lambda case: 1, fault=lambda case: "", seed=0):
    """Errors are a multiple of the noise, and scatter as they do at 93 layers."""
    generator = random.Random(seed)

    def run(case):
        def draw():
            return (0.085 if case.is_state_probe else 0.24) * generator.lognormvariate(0, 0.12)

        error = multiple(case) * draw()
        difference = Difference(12, 3 * error, error)
        path = PathResult("disaggregated", case.length, 0, difference, fault(case), error)
        return CaseResult(case, [path], draw())

    return lambda cases: [run(case) for case in cases]


def problems(run):
    return [check.problem for check in judge_by_noise(run, LENGTHS).checks if check.problem]


def test_noise_alone_passes_and_a_middle_layer_s_loss_fails():
    for seed in range(200):
        assert not problems(cluster(seed=seed))
        assert problems(cluster(lambda case: 1.5 if case.is_state_probe else 1.1, seed=seed))


def test_one_outlier_passes_but_a_length_that_is_always_wrong_fails():
    assert not problems(cluster(lambda case: 6 if (case.length, case.seed) == (129, 0) else 1))
    assert len(problems(cluster(lambda case: 6 if case.length == 129 else 1))) == 1


@pytest.mark.parametrize(("fault", "count"), [(PULL_FAILED, 4), ("was computed again", 0)])
def test_only_a_failed_transfer_gets_no_second_try(fault, count):
    assert len(problems(cluster(fault=lambda case: "" if case.seed else fault))) == count


def test_one_nan_fails():
    assert len(problems(cluster(lambda case: 1 if case.seed else math.inf))) == 4


def test_a_fixed_tolerance_gives_no_second_try():
    run = cluster(lambda case: 0 if case.length < 129 or case.seed else 0.01)
    checks = judge_by_tolerance(run, LENGTHS, 1e-4).checks
    assert [bool(check.problem) for check in checks] == [False, False, True]

import math

import pytest

from cluster_api.logprobs import TokenLogprobs, compare_logprobs


def answer(*steps):
    """Each step maps tokens to logprobs, the chosen one first."""
    return [TokenLogprobs(next(iter(step)), step) for step in steps]


FIRST, SECOND = {1: -0.5, 2: -2.0}, {3: -1.0, 4: -1.05}


@pytest.mark.parametrize(
    ("other", "num_equal", "max_error", "rms_error"),
    [
        (answer(FIRST, SECOND), 2, 0, 0),
        (answer({1: -0.9, 2: -2.0}, SECOND), 2, 0.4, 0.2),
        (answer(FIRST, {4: -1.0, 3: -1.05}), 1, 0.05, 0.05 / 2**0.5),
        (answer({2: -0.5, 1: -2.0}, SECOND), 0, 1.5, 1.5),
        (answer({9: -0.5, 2: -2.0}, SECOND), 0, math.inf, 1.5**0.5),
        (answer({1: -0.5, 2: math.nan}, SECOND), 2, math.inf, math.inf),
        (answer(FIRST), 1, math.inf, math.inf),
    ],
    ids=["same", "off", "near tie", "other token", "unlisted token", "NaN", "cut short"],
)
def test_difference_is_the_same_both_ways(other, num_equal, max_error, rms_error):
    difference = compare_logprobs(answer(FIRST, SECOND), other)
    assert difference == compare_logprobs(other, answer(FIRST, SECOND))
    assert difference.num_equal_tokens == num_equal
    assert (difference.max_error, difference.rms_error) == pytest.approx((max_error, rms_error))

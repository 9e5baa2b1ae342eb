import math

import pytest

from baton.parity import Answer, differ


def answer(*steps):
    """Each step maps tokens to logprobs, the chosen one first."""
    tokens = [next(iter(step)) for step in steps]
    logprobs = [step[token] for step, token in zip(steps, tokens, strict=True)]
    return Answer(tokens, logprobs, list(steps), 0, "p", "d", 0, "")


EXPECTED = answer({1: -0.5, 2: -2.0}, {3: -1.0, 4: -1.05})


@pytest.mark.parametrize(
    ("actual", "num_equal", "problem"),
    [
        (answer({1: -0.52}, {3: -1.0}), 2, ""),
        (answer({1: -0.5}, {4: -1.0}), 1, ""),
        (answer({2: -2.0}, {3: -1.0}), 0, "token 0 is 2, not 1"),
        (answer({1: -0.5}, {9: -1.0}), 1, "token 1 is 9, not 3"),
        (answer({1: -0.9}, {3: -1.0}), 0, "the logprob of token 0 is off by 0.4"),
        (answer({1: math.nan}, {3: -1.0}), 0, "the logprob of token 0 is off by nan"),
    ],
)
def test_only_a_near_tie_excuses_another_token(actual, num_equal, problem):
    assert differ(EXPECTED, actual, 0.1)[::2] == (num_equal, problem)

"""What the tests of layouts and cache kinds share. Each case may run beside the others.

The environment may set:

- GPU_TEST_VLLM_ARGS, flags for every engine
- GPU_TEST_ON_CPU, to run the cases that a CPU can
"""

import json
import math
import os

import pytest

from k3_cpu.plugin import has_gpu
from tests.support.cluster import baton

MARKS = [
    pytest.mark.engine,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not (has_gpu() or os.getenv("GPU_TEST_ON_CPU")), reason="needs a GPU"),
]
NEEDS_GPU = pytest.mark.skipif(not has_gpu(), reason="needs a GPU")
RMS_TOLERANCE = 0.15 if has_gpu() else 1e-4


def verify(fleet, label):
    """Runs `baton verify`, and returns the checks that failed."""
    fleet.say(f"verifying {label}")
    run = baton("verify", f"--url={fleet.url}", "--json", "--concurrency=16")
    assert run.stdout, run.stderr
    verdict = json.loads(run.stdout)
    checks = verdict["checks"]
    failed = [(c["path"], c["num_prompt_tokens"], c["problem"]) for c in checks if c["problem"]]
    noise = ", ".join(f"{kind} {rms:.3f}" for kind, rms in verdict["noise"].items()) or "none"
    fleet.say(
        f"{label}: {len(checks) - len(failed)} of {len(checks)}; noise: {noise}; {failed[:3]}"
    )
    assert run.returncode == bool(failed)
    assert any(check["path"] == "disaggregated" for check in checks)
    return failed


def assert_alike(fleet, actual, expected):
    """For answers whose tokens a bias forces."""
    assert actual.tokens == expected.tokens
    error = math.dist(actual.logprobs, expected.logprobs) / len(expected.tokens) ** 0.5
    fleet.say(f"logprobs within {error:.2g} (RMS)")
    assert error < RMS_TOLERANCE

"""Prompt graphs and states written inside a pass, against vLLM's ordinary path. Needs a GPU.

GPU_TEST_MODEL may name another shallow checkpoint, such as k3-mini-vision.
"""

import os

import pytest

from baton.models import find_model
from k3_cpu.plugin import has_gpu
from tests.support.answers import fresh_salt, prompt_of
from tests.support.rig import ask, open_rig

pytestmark = [pytest.mark.engine, pytest.mark.skipif(not has_gpu(), reason="needs a GPU")]
# A graph holds one prompt of its size less three rows. The last is too long for any.
SIZES = 64, 256, 512, 768, 1024, 1536, 2560
LENGTHS = [2, *(size + beyond for size in SIZES for beyond in (-3, -2))]
TOLERANCE = 0.15


@pytest.fixture(scope="module")
def rig():
    flags = [
        f"--model={find_model(os.environ.get('GPU_TEST_MODEL', 'k3-mini')).folder}",
        *("--max-model-len=8000", "--max-num-seqs=16", "--gpu-memory-utilization=0.01"),
        f"--kv-cache-memory-bytes={1 << 29}",
        '--compilation-config={"mode":0,"cudagraph_mode":"FULL_AND_PIECEWISE"}',
    ]
    with open_rig({"pool.enabled": False, "host_cache.memory_bytes": 0}, flags) as rig:
        yield rig


def run_with_nan_padding(rig, uses_graphs, history, turn, salt):
    """The turn beside three streams: all four results, and how many steps came from a graph."""
    runner = rig.engine.core.model_executor.driver_worker.worker.model_runner
    runner.costs = runner.costs._replace(launch_seconds=1.0)  # as a deep model's
    graphs, replay, steps = runner.graphs, runner.replay, []
    table = next(p for name, p in runner.model.named_parameters() if "embed_tokens" in name)
    table[1] = float("nan")  # no prompt has this token

    def replay_with_nan(step):
        steps.append(step)
        inputs = graphs[step.shape].inputs
        inputs.input_ids.masked_fill_(inputs.is_padding, 1)
        return replay(step)

    runner.graphs, runner.replay = graphs if uses_graphs else {}, replay_with_nan
    try:
        rig.run(forced(history, salt, 1))
        submits = [forced(prompt_of(40, seed), None, 12) for seed in range(3)]
        for submit in submits:
            rig.start(submit)
        for _ in range(4):
            rig.step()
        steps.clear()
        rig.start(last := forced(history + turn, salt, 4))
        return [rig.finish(submit) for submit in (last, *submits)], len(steps)
    finally:
        runner.graphs, runner.replay = graphs, replay


def forced(prompt, salt, num_tokens):
    return ask(prompt, salt, max_tokens=num_tokens, logit_bias={65: 100})


@pytest.mark.parametrize("length", LENGTHS)
def test_a_turn_takes_one_graph_and_padding_never_reaches_a_state(rig, length):
    history, turn = prompt_of(701), prompt_of(length)
    got, num_steps = rig.call(run_with_nan_padding, True, history, turn, fresh_salt())
    expected, _ = rig.call(run_with_nan_padding, False, history, turn, fresh_salt())
    assert num_steps == (length != LENGTHS[-1])
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=TOLERANCE)


@pytest.mark.parametrize("length", [200, 1400, 3000])
def test_a_state_written_inside_a_pass_resumes_like_a_cold_run(rig, length):
    history, turn, salt = prompt_of(701), prompt_of(length), fresh_salt()
    rig.call(run_with_nan_padding, True, history, turn, salt)
    kept = len(history) + (length - 1) // 16 * 16
    other = (history + turn)[:kept] + prompt_of(2, seed=1)
    warm, cold = rig.run(forced(other, salt, 6)), rig.run(forced(other, None, 6))
    assert warm.cached == kept
    assert warm.logprobs == pytest.approx(cold.logprobs, abs=TOLERANCE)

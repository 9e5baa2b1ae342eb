"""The CPU model against what vLLM's own K3 kernels answered: see record_gpu_logprobs.py."""

import json
from pathlib import Path

import pytest

from k3_cpu.checkpoints.store import REVISION

RECORDED = json.loads(Path(__file__).with_name("gpu_logprobs.json").read_text())
BF16_TOLERANCE = 0.15


def top_logprobs(cluster, prompt):
    body = {
        "model": cluster.model,
        "prompt": prompt,
        "max_tokens": 1,
        "temperature": 0,
        "logprobs": 20,
        "return_tokens_as_token_ids": True,
    }
    reply = cluster.http.post("/v1/completions", json=body).raise_for_status().json()
    (step,) = reply["choices"][0]["logprobs"]["top_logprobs"]
    return {name.removeprefix("token_id:"): value for name, value in step.items()}


def test_the_recording_is_of_this_checkpoint():
    assert RECORDED["checkpoint_revision"] == REVISION


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: len(case["prompt"]))
def test_logprobs_agree_with_the_gpu_at_every_step(cluster, case):
    """Each step is fed the GPU's tokens, so a near tie cannot part the two."""
    prompt, errors = list(case["prompt"].encode()), []
    for index, on_gpu in enumerate(case["steps"]):
        on_cpu = top_logprobs(cluster, prompt + case["tokens"][:index])
        errors += [abs(on_cpu[token] - value) for token, value in on_gpu.items()]
    print(f"largest error {max(errors):.3f}, mean {sum(errors) / len(errors):.3f}")
    assert max(errors) < BF16_TOLERANCE

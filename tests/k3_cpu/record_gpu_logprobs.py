"""Record what vLLM's own K3 model answers on a GPU, for CI to hold the CPU model to.

python tests/k3_cpu/record_gpu_logprobs.py tests/k3_cpu/gpu_logprobs.json
"""

import json
import random
import sys

import torch
import vllm

from k3_cpu.checkpoints.store import REVISION, ensure_checkpoint
from k3_cpu.plugin import has_gpu

LENGTHS = (5, 200, 1700)
NUM_STEPS = 8


def record():
    engine = vllm.LLM(
        str(ensure_checkpoint("k3-mini")),
        skip_tokenizer_init=True,
        max_model_len=4096,
        max_num_seqs=4,
        kv_cache_memory_bytes=1 << 28,
        gpu_memory_utilization=0.05,
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    )
    greedy = vllm.SamplingParams(
        max_tokens=NUM_STEPS, temperature=0, ignore_eos=True, logprobs=10, detokenize=False
    )
    cases = []
    for length in LENGTHS:
        prompt = random.Random(length).choices(range(32, 127), k=length)
        (answer,) = engine.generate({"prompt_token_ids": prompt}, greedy)[0].outputs
        steps = [{t: round(p.logprob, 4) for t, p in step.items()} for step in answer.logprobs]
        cases.append({"prompt": bytes(prompt).decode(), "tokens": answer.token_ids, "steps": steps})
    return {
        "command": __doc__.split("\n\n")[1].strip(),
        "card": torch.cuda.get_device_name(),
        "vllm": vllm.__version__,
        "checkpoint_revision": REVISION,
        "cases": cases,
    }


if __name__ == "__main__":
    if not has_gpu():
        sys.exit("this needs a GPU: on a CPU it would record the model under test")
    recorded = record()
    with open(sys.argv[1], "w") as file:
        file.write(json.dumps(recorded) + "\n")

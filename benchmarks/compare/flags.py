"""Each system's vLLM flags. The tuned ones are the best that were found for k3-rank's sessions."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.compare.sizes import Sizes

RIVAL_FLAGS = (
    "--enable-prefix-caching",
    "--prefix-match-unit=64",  # by default a state is kept only at a block's edge
    "--enable-mamba-shared-prefix-checkpoint",  # and one where two prompts were seen to part
    "--long-prefill-token-threshold=0",
    "--max-num-seqs=64",
    "--enable-prompt-tokens-details",
    "--disable-uvicorn-access-log",
)
RIVAL_GPU_FLAGS = ("--max-num-batched-tokens=16384",)
RIVAL_CPU_FLAGS = ("--max-num-batched-tokens=1024",)

# Fewer sizes than vLLM's 51, each of which takes a second to capture, but denser where streams are.
_PLAIN_GRAPHS = 1, 2, 4, 6, 8, 10, 12, 16, 24, 32, 64, 128, 256, 384, 512
_TUNED_GRAPHS = 1, 2, 4, 6, 8, 10, 12, 16, 64, 128, 256, 512, 768, 1024, 2048, 4096
_MIN_SEQUENCES = 20
# vLLM keeps states only where chunks end. A first chunk of 19 blocks ends in an agent's preamble.
_KEEP_STATES = "--prefix-cache-retention-interval=768"


class Tuning(NamedTuple):
    large_graphs: Sequence[int]
    """Up to a whole step, so that no step with a prompt is launched kernel by kernel."""
    flags: Sequence[str] = ()


# Beside streams, a step is a few tokens over half of 8,192 or 16,384. A first chunk has 14,336.
BATON = Tuning((4112, 6144, 8192, 8208, 12288, 14336, 16384))
CONNECTORS = Tuning((6144, 9216, 12288, 14656), (_KEEP_STATES, "--max-num-batched-tokens=14656"))
COLOCATED = Tuning(
    (6144, 9216, 12288, 14656, 18432, 23552, 29312),
    (
        _KEEP_STATES,
        # A long prompt takes half of a step, so that later turns run beside it.
        "--max-num-batched-tokens=29312",
        "--long-prefill-token-threshold=14592",
        "--prefill-schedule-interval=24",  # the steps between are the streams' alone
        "--cache-aware-admission-window=16",
        "--cache-aware-admission-threshold=0",
    ),
)


def gpu_flags(sizes: Sizes, tuning: Tuning) -> list[str]:
    graphs: Sequence[int] = _PLAIN_GRAPHS
    flags = ["--gpu-memory-utilization=0.05"]  # with a fixed cache, only what must be free at first
    if sizes.tuned_flags:
        # No more than needed: capturing a large graph takes memory for each sequence.
        at_once = *sizes.loads, *sizes.streams, sizes.burst_sessions, sizes.delayed_streams + 1
        num_sequences = max(_MIN_SEQUENCES, *at_once)
        graphs = sorted({*_TUNED_GRAPHS, num_sequences, *tuning.large_graphs})
        flags += [f"--max-num-seqs={num_sequences}", *tuning.flags]
    config = {"mode": 0, "cudagraph_mode": "FULL_AND_PIECEWISE", "cudagraph_capture_sizes": graphs}
    return [f"--compilation-config={json.dumps(config)}", *flags]

"""Many streams, and steps small enough that a local prefill delays them only briefly."""

from engine_host.profile import RoleProfile

_FAIR = ("--long-prefill-token-threshold=128", "--long-prefill-token-threshold-adaptive")

DECODE = RoleProfile(
    role="decode",
    gpu_flags=("--max-num-batched-tokens=4096", "--max-num-seqs=128", *_FAIR),
    cpu_flags=("--max-num-batched-tokens=512", "--max-num-seqs=64", *_FAIR),
)

"""Large steps, shared out so that a long prompt does not hold short ones behind it."""

from engine_host.profile import RoleProfile

# With others waiting, a prompt gets at most this much of a step, or its fair share if more.
_FAIR = ("--long-prefill-token-threshold=256", "--long-prefill-token-threshold-adaptive")

PREFILL = RoleProfile(
    role="prefill",
    gpu_flags=("--max-num-batched-tokens=16384", "--max-num-seqs=32", *_FAIR),
    cpu_flags=("--max-num-batched-tokens=1024", "--max-num-seqs=16", *_FAIR),
)

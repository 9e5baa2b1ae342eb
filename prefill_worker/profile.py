"""Few prompts at a time, in large steps."""

from engine_host.profile import RoleProfile

PREFILL = RoleProfile(
    role="prefill",
    gpu_flags=("--max-num-batched-tokens=16384", "--max-num-seqs=32"),
    cpu_flags=("--max-num-batched-tokens=1024", "--max-num-seqs=16"),
)

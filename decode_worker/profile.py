"""Many streams. While there are any, prompts take at most half of a step."""

from engine_host.profile import RoleProfile

DECODE = RoleProfile(
    role="decode",
    gpu_flags=("--max-num-batched-tokens=8192", "--max-num-seqs=128"),
    cpu_flags=("--max-num-batched-tokens=512", "--max-num-seqs=64"),
)

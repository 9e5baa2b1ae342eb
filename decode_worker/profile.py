"""Many streams. While there are any, prompts take at most half of a step."""

from dataclasses import replace

from cluster_api.config import Config
from engine_host.profile import RoleProfile

DECODE = RoleProfile(
    role="decode",
    gpu_flags=("--max-num-batched-tokens=8192", "--max-num-seqs=128"),
    cpu_flags=("--max-num-batched-tokens=512", "--max-num-seqs=64"),
)
_COLOCATED = replace(DECODE, gpu_flags=("--max-num-batched-tokens=16384", "--max-num-seqs=128"))


def fit_to_cluster(profile: RoleProfile, config: Config) -> RoleProfile:
    """With no prefill worker, long prompts run on decode workers, and need large steps too."""
    return _COLOCATED if profile == DECODE and not config.prefill.count else profile

"""What a role decides for its engine."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class RoleProfile:
    role: Literal["prefill", "decode"]
    gpu_flags: tuple[str, ...]
    """Defaults for vLLM, which the operator's own flags override."""
    cpu_flags: tuple[str, ...]

"""What a step policy is shown before each engine step, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from cluster_api.proto.worker_pb2 import Step


@dataclass(frozen=True, slots=True)
class PendingPrompt:
    """A request that has tokens to compute or to pull before it can sample."""

    id: str
    num_remaining_tokens: int
    """To compute, after whatever it resumes from."""
    max_chunk_tokens: int
    """The most that one step can take: a chunk ends where a state is to be kept."""
    num_missing_blocks: int = 0
    """Free blocks that it must still take to reach its end."""
    priority: int = 0
    has_memory: bool = False
    """Whether it has started, and so holds blocks and a slot."""
    is_pulling: bool = False
    """Whether a pull must end before it can compute."""
    num_unoffered_rows: int = 0
    """Of that pull, the rows that its source has not offered yet."""
    num_part_rows: int = 0
    """The most rows that its source has offered at once: about one of its steps."""


@dataclass(frozen=True, slots=True)
class StepInputs:
    prompts: Sequence[PendingPrompt]
    """In the order of their arrival."""
    max_tokens: int
    """What is left of the step once every stream has its token."""
    num_streams: int
    num_free_blocks: int
    """Less what the streams need in order to grow."""
    num_free_slots: int


Grants = dict[str, int]
"""The tokens that each prompt computes in this step. 0 lets it take memory and start its pull."""


class StepPolicy(Protocol):
    """Called from the engine's thread only. Streams are in every step, and need no grant."""

    def plan(self, inputs: StepInputs) -> Grants: ...

    def observe(self, step: Step) -> None:
        """A step has ended. The next one may have been planned already."""

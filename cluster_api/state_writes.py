"""States that a model writes from inside a forward pass, so that keeping one adds no pass.

The scheduler's side and both model runners share this; the CPU plugin knows nothing else of them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple


class WriteAbility(NamedTuple):
    """What a model's recurrent kernel can write within one chunk of a prompt."""

    max_states: int = 0
    alignment: int = 1
    """A state lies a multiple of this many tokens after the chunk's start."""


ANY_STATES = WriteAbility(max_states=1 << 30)
FLASH_KDA_STATES = WriteAbility(max_states=1, alignment=16)
# If the next prompt parts before a chunk's only state, the whole chunk is computed again. So the
# state near a prompt's end moves back by this share of the chunk.
NEAR_END_SHARE = 1 / 16


class StateWrite(NamedTuple):
    request_id: str
    offset: int
    """Tokens of the chunk that the state covers: at least one, and not all."""
    sources: list[int]
    """For each cache group, the block with the request's running state. 0 if it has rows."""
    targets: list[int]


def state_writes_of(scheduler_output: Any) -> Sequence[StateWrite]:
    """None in vLLM's own warm-up steps, or under another connector."""
    jobs = getattr(scheduler_output.kv_connector_metadata, "jobs", None)
    return jobs.state_writes if jobs else ()

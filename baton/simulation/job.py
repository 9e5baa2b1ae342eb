"""One simulated worker's share of a request."""

from dataclasses import dataclass, field

from cluster_api.state_writes import WriteAbility
from kv_transfer.scheduler.request_state import RequestSnapshotState


@dataclass(eq=False)
class Job:
    id: str
    """The router's attempt id."""
    snapshots: RequestSnapshotState
    """Its keys cover the prompt and the whole answer."""
    num_prompt_tokens: int
    """To compute: a prefill worker leaves out the last."""
    num_output_tokens: int
    num_reserved_tokens: int
    priority: int
    checkpoints: list[int]
    position: int = 0
    """Before it starts, where it expects to."""
    resume_key: bytes = b""
    has_memory: bool = False
    pages: list[int] = field(default_factory=list)
    """Before it has memory, those that it expects to share."""
    is_pulling: bool = False
    num_offered_rows: int = 0
    """By the source of its pull."""
    num_part_rows: int = 0
    """The most that the source has offered at once."""
    num_held_rows: int = 0
    """Of that pull: those that it had, and those that it has asked for since."""

    def clip_chunk(self, num_tokens: int, ability: WriteAbility) -> int:
        chunk = range(self.position, min(self.position + num_tokens, self.num_prompt_tokens))
        return self.snapshots.chunk_end(chunk, self.num_prompt_tokens, ability) - chunk.start

    @property
    def num_unoffered_rows(self) -> int:
        pull = self.snapshots.pull
        return pull.num_tokens - self.num_offered_rows if pull and self.is_pulling else 0

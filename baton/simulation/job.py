"""One simulated worker's share of a request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from baton.simulation.keys import SpanKeys
from baton.simulation.store import Pages


@dataclass(eq=False)
class Job:
    keys: SpanKeys
    """Of the prompt and the whole answer."""
    num_prompt_tokens: int
    """To compute: a prefill worker leaves out the last."""
    num_output_tokens: int
    cuts: dict[int, bool]
    """Where to keep a state, and whether that is a checkpoint."""
    on_admit: Callable[["Job"], None]
    """It has memory. Call `Engine.start` when whatever it pulls is there."""
    on_prefilled: Callable[[], None]
    on_end: Callable[[], None] = lambda: None
    position: int = 0
    """Before it starts, where it expects to."""
    rungs: Sequence[int] = ()
    """A chunk that passes one of these keeps a state at its start."""
    is_pulling: bool = False
    priority: int = 0
    source: "Job | None" = None
    """The remote prefill that it takes over."""
    on_step: Callable[[], None] = lambda: None
    num_step_tokens: int = 0
    """Of its worker's steps, once it has computed in one."""
    has_memory: bool = False
    pages: Pages = field(default_factory=list)

    @property
    def num_chunk_tokens(self) -> int:
        """To its end, or to the next state that is kept."""
        ends = (cut for cut in self.cuts if self.position < cut < self.num_prompt_tokens)
        return min(ends, default=self.num_prompt_tokens) - self.position

"""Where the tokens of a step go in a graph of fixed size.

    |  prompts  | padding |  streams  | padding |
    0              num_prompt_rows           num_rows

KDA's kernel wants sequences that cover the prompts' rows and are not empty, so each unused slot
gets one row of padding, and the last slot gets the rest.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
PADDING = -1


@dataclass(frozen=True)
class GraphShape:
    num_prompt_rows: int
    num_prompt_slots: int
    """One of them is always padding."""
    num_streams: int

    @property
    def num_rows(self) -> int:
        return self.num_prompt_rows + self.num_streams


@dataclass(frozen=True)
class PaddedStep:
    shape: GraphShape
    tokens: Indices
    """For each row of the graph, the step's token in it, or PADDING."""
    rows: Indices
    """For each of the step's tokens, its row."""
    requests: Indices
    """For each prompt slot and then each stream slot, the step's request in it, or PADDING."""
    slot_starts: Indices
    """The first row of each prompt slot, and the end of the last."""
    prompt_starts: Indices
    """The same with empty slots for padding."""
    stream_starts: Indices


def pad_step(
    lengths: Indices, is_stream: NDArray[np.bool_], shape: GraphShape
) -> PaddedStep | None:
    """`lengths` are each request's tokens, in the step's order. None if the step does not fit."""
    prompts, streams = np.flatnonzero(~is_stream), np.flatnonzero(is_stream)
    num_spare_slots = shape.num_prompt_slots - len(prompts)
    num_prompt_tokens = int(lengths[prompts].sum())
    num_spare_rows = shape.num_prompt_rows - num_prompt_tokens
    if not (0 < num_spare_slots <= num_spare_rows and len(streams) <= shape.num_streams):
        return None
    is_streams_token = np.repeat(is_stream, lengths)
    rows = np.empty(len(is_streams_token), np.int64)
    rows[~is_streams_token] = np.arange(num_prompt_tokens)
    rows[is_streams_token] = shape.num_prompt_rows + np.arange(len(streams))
    tokens = np.full(shape.num_rows, PADDING)
    tokens[rows] = np.arange(len(rows))
    requests = np.full(shape.num_prompt_slots + shape.num_streams, PADDING)
    requests[: len(prompts)] = prompts
    requests[shape.num_prompt_slots :][: len(streams)] = streams
    slot_starts = np.cumsum([0, *lengths[prompts], *[1] * num_spare_slots])
    slot_starts[-1] = shape.num_prompt_rows
    return PaddedStep(
        shape,
        tokens,
        rows,
        requests,
        slot_starts,
        prompt_starts=np.minimum(slot_starts, num_prompt_tokens),
        stream_starts=np.minimum(np.arange(shape.num_streams + 1), len(streams)),
    )

"""One line of a trace of live traffic, as the gateway writes it and `baton bench` reads it."""

from itertools import chain
from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

_Length = Annotated[int, Field(gt=0, le=100_000_000)]
_Time = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class RecordedRequest(BaseModel):
    """An id is a keyed hash of every token up to a position, in the prompt and then the answer.

        tokens       |---- segment ----|---- segment ----|-block-|-block-|-block-|--
        segment_ids                    0                 1
        hash_ids                                                 0       1       2

    An earlier line has listed the blocks of those segments, so a turn's line stays short.
    """

    baton_trace: Annotated[int, Field(ge=1, le=1)]
    """The format."""
    timestamp: _Time
    """Of its arrival, in milliseconds since the epoch."""
    duration: _Time
    """In milliseconds."""
    input_length: _Length
    output_length: _Length
    prompt_id: int
    """The id at the prompt's last token."""
    segment_tokens: _Length
    segment_ids: list[int]
    block_tokens: _Length
    first_block_tokens: _Length
    """In the first segment, where a few tokens are a large share of a short prompt."""
    hash_ids: list[int]

    @property
    def num_tokens(self) -> int:
        return self.input_length + self.output_length

    @property
    def positions(self) -> list[int]:
        """Of `segment_ids`, and then of `hash_ids`."""
        return [*chain.from_iterable(self._runs())]

    def _runs(self) -> tuple[range, range, range]:
        segment, end = self.segment_tokens, self.num_tokens
        start = len(self.segment_ids) * segment
        first_end = 0 if start else min(segment, end)
        return (
            range(segment, start + 1, segment),
            range(self.first_block_tokens, first_end + 1, self.first_block_tokens),
            range(max(start, segment) + self.block_tokens, end + 1, self.block_tokens),
        )

    @model_validator(mode="after")
    def _ids_fit(self) -> Self:
        segments, *blocks = self._runs()
        if segments.stop > self.num_tokens + 1 or len(self.hash_ids) != sum(map(len, blocks)):
            raise ValueError(f"its ids do not fit {self.num_tokens} tokens")
        return self

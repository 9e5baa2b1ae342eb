"""One line of a trace of live traffic, as the gateway writes it and `baton bench` reads it."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

_Length = Annotated[int, Field(gt=0, le=100_000_000, strict=True)]
_Time = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]


class RecordedRequest(BaseModel):
    """An id is a keyed hash of every token up to a position, in the prompt and then the answer.

        tokens       |---- segment ----|---- segment ----|-block-|-block-|-block-|--
        segment_ids                    0                 1
        hash_ids                                                 0       1       2

    An earlier line has listed the blocks of those segments, so a turn's line stays short.
    """

    baton_trace: Literal[1]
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
    hash_ids: list[int]

    @property
    def num_tokens(self) -> int:
        return self.input_length + self.output_length

    @property
    def positions(self) -> list[int]:
        """Of `segment_ids`, and then of `hash_ids`."""
        start, step = len(self.segment_ids) * self.segment_tokens, self.block_tokens
        segments = range(self.segment_tokens, start + 1, self.segment_tokens)
        return [*segments, *range(start + step, self.num_tokens + 1, step)]

    @model_validator(mode="after")
    def _ids_fit(self) -> Self:
        num_rest = self.num_tokens - len(self.segment_ids) * self.segment_tokens
        if len(self.hash_ids) != num_rest // self.block_tokens:
            raise ValueError(f"its ids do not fit {self.num_tokens} tokens")
        return self

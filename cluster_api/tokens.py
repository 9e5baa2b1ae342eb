"""Outputs that hold one token and nothing else, which travel as columns."""

from collections.abc import Iterable

from cluster_api.proto.generation_pb2 import Output, Tokens
from cluster_api.proto.router_pb2 import RelayOutputs

Token = tuple[str, int]
"""A request's id, and its next token."""


def is_bare(output: Output) -> bool:
    return len(output.token_ids) == 1 and len(output.ListFields()) == 2


def read_tokens(tokens: Tokens) -> Iterable[Token]:
    # A slice copies a column in one call. Iterating over it would make a call for each item.
    return zip(tokens.request_ids[:], tokens.token_ids[:], strict=True)


def as_output(item: Output | Token) -> Output:
    return Output(request_id=item[0], token_ids=item[1:]) if isinstance(item, tuple) else item


def pack_outputs(items: Iterable[Output | Token]) -> RelayOutputs:
    """Columns are read first, so a token that follows an output of its request is one too."""
    request_ids, token_ids, outputs, with_output = [], [], [], set()
    for item in items:
        if isinstance(item, tuple) and item[0] not in with_output:
            request_ids.append(item[0])
            token_ids.append(item[1])
        else:
            outputs.append(as_output(item))
            with_output.add(outputs[-1].request_id)
    batch = RelayOutputs(outputs=outputs)
    batch.tokens.request_ids.extend(request_ids)
    batch.tokens.token_ids.extend(token_ids)
    return batch

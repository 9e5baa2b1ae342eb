"""`AnswerReader` and `MarkupDecoder` in the places where vLLM keeps its own.

vLLM's K3 parsers search the whole answer at every token, take a marker's spelling for the marker,
and lose the calls after a missing closer. Its grammars for tool calls are kept.
"""

import json
import secrets
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    FunctionCall,
)
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer

from gateway.context import CURRENT
from gateway.k3.answer import AnswerReader, CallPiece
from gateway.k3.markup import CLOSE, END, OPEN, SPELLINGS, MarkupDecoder, token_table


class K3Vocabulary:
    """Each token's bytes, and the ids of K3's markers. It never changes."""

    def __init__(self, tokenizer: Any) -> None:
        special = {index: str(token) for index, token in tokenizer.added_tokens_decoder.items()}
        special |= {tokenizer.convert_tokens_to_ids(spelling): spelling for spelling in SPELLINGS}
        tokens = tokenizer.convert_ids_to_tokens(list(range(tokenizer.max_token_id + 1)))
        self.table = token_table(tokens, special)
        self.open_id, self.close_id, self.end_id = map(self.table.index, (OPEN, CLOSE, END))
        self.last_ids = {self.end_id, tokenizer.eos_token_id}


class K3Detokenizer(BaseIncrementalDetokenizer):
    def __init__(self, params: Any, vocabulary: K3Vocabulary, hides_tags: bool) -> None:
        super().__init__(SimpleNamespace(sampling_params=params))
        self._decode = MarkupDecoder(vocabulary.table, hides_tags).decode

    def decode_next(self, next_token_id: int) -> str:
        return self._decode(next_token_id)


def make_parser(vllm_parser: type, vocabulary: K3Vocabulary) -> type:
    return type("K3Parser", (_K3Parsing, vllm_parser), {"vocabulary": vocabulary})


class _K3Parsing:
    """Overrides of vLLM's `Parser`. One instance reads one answer."""

    vocabulary: K3Vocabulary
    _num_reasoning_tokens, _is_counting = 0, True

    @cached_property
    def _reader(self) -> AnswerReader:
        context = CURRENT.get()
        assert context.chat_prompt is not None
        return AnswerReader(context.chat_prompt.is_thinking, context.has_markup_grammar)

    def adjust_request(self, request: Any) -> Any:
        is_forced = request.tools and request.tool_choice not in (None, "auto", "none")
        if is_forced and request.extract_structured_outputs():
            CURRENT.get().ignored.add("response_format")
        request = super().adjust_request(request)  # type: ignore[misc]
        if is_forced and request.structured_outputs and request.structured_outputs.structural_tag:
            tag = _without_preamble(request.structured_outputs.structural_tag)
            request.structured_outputs = StructuredOutputsParams(structural_tag=tag)
        return request

    def parse(
        self,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> tuple[str | None, str | None, list[FunctionCall]]:
        piece = self._reader.read(model_output, True, self._ends(model_output_token_ids))
        calls = [
            FunctionCall(id=_new_call_id(), name=call.name, arguments=call.arguments)
            for call in piece.calls
            if request.tool_choice != "none"
        ]
        return piece.reasoning or None, piece.content or None, calls

    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Any,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        piece = self._reader.read(delta_text, finished, finished and self._ends(delta_token_ids))
        fields: dict[str, Any] = {}
        if piece.reasoning and request.include_reasoning:
            fields["reasoning"] = piece.reasoning
        if piece.content:
            fields["content"] = piece.content
        if piece.calls and request.tool_choice != "none":
            fields["tool_calls"] = [_call_delta(call) for call in piece.calls]
        return DeltaMessage(**fields) if fields else None

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        """Those before the first marker. Each call's `token_ids` extend the last call's."""
        prompt = CURRENT.get().chat_prompt
        if self._is_counting and prompt and prompt.is_thinking:
            markers = self.vocabulary.open_id, self.vocabulary.close_id
            for token_id in token_ids[self._num_reasoning_tokens :]:
                if token_id in markers:
                    self._is_counting = False
                    break
                self._num_reasoning_tokens += 1
        return self._num_reasoning_tokens

    def _ends(self, token_ids: Sequence[int]) -> bool:
        return bool(token_ids) and token_ids[-1] in self.vocabulary.last_ids


def _without_preamble(structural_tag: str) -> str:
    """A forced call comes with no text before it, as in OpenAI's and Anthropic's own services."""
    tag = json.loads(structural_tag)
    for element in tag["format"].get("elements", ()):
        if element.get("type") == "tag" and element.get("begin") == "":
            closer = element["end"]
            element.clear()
            element.update(type="const_string", value=closer)
    return json.dumps(tag)


def _call_delta(call: CallPiece) -> DeltaToolCall:
    if call.name is None:
        return DeltaToolCall(index=call.index, function=DeltaFunctionCall(arguments=call.arguments))
    function = DeltaFunctionCall(name=call.name, arguments=call.arguments)
    return DeltaToolCall(index=call.index, id=_new_call_id(), type="function", function=function)


def _new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"

"""`AnswerReader` and `MarkupDecoder` in the places where vLLM keeps its own.

vLLM's K3 parsers search the whole answer at every token, take a marker's spelling for the marker,
and lose the calls after a missing closer.
"""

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
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer, check_stop_strings

from gateway.context import CURRENT
from gateway.k3.answer import AnswerReader, CallPiece
from gateway.k3.grammar.answer import MarkerIds
from gateway.k3.markup import CLOSE, END, OPEN, SEP, SPELLINGS, MarkupDecoder, token_table


class K3Vocabulary:
    """Each token's bytes, and the ids of K3's markers. It never changes."""

    def __init__(self, tokenizer: Any) -> None:
        special = {index: str(token) for index, token in tokenizer.added_tokens_decoder.items()}
        special |= {tokenizer.convert_tokens_to_ids(spelling): spelling for spelling in SPELLINGS}
        tokens = tokenizer.convert_ids_to_tokens(list(range(tokenizer.max_token_id + 1)))
        self.table = token_table(tokens, special)
        self.open_id, self.close_id, self.end_id = map(self.table.index, (OPEN, CLOSE, END))
        self.marker_ids = MarkerIds(self.open_id, self.close_id, self.table.index(SEP), [*special])
        self.last_ids = {self.end_id, tokenizer.eos_token_id}


class K3Detokenizer(BaseIncrementalDetokenizer):
    """One answer's markup. Stop strings are looked for in its text, not its reasoning or calls."""

    output_text: str
    stop_buffer_length: int

    def __init__(self, params: Any, vocabulary: K3Vocabulary, is_thinking: bool) -> None:
        super().__init__(SimpleNamespace(sampling_params=params))
        self._decode, self._is_thinking = MarkupDecoder(vocabulary.table).decode, is_thinking
        self._last_ids = vocabulary.last_ids
        self._stops: list[str] = self.stop
        self.stop: list[str] = []
        self._most_held = self.stop_buffer_length
        self._reader, self._num_text_chars = AnswerReader(is_thinking), 0

    @property
    def has_ended(self) -> bool:
        """Whether the model itself ended the answer."""
        return bool(self.token_ids) and self.token_ids[-1] in self._last_ids

    @property
    def has_cut_call(self) -> bool:
        """Whether something other than the model's own end came inside a call."""
        if self.has_ended:
            return False
        reader = AnswerReader(self._is_thinking)
        reader.read(self.output_text)
        return reader.is_in_call

    def decode_next(self, next_token_id: int) -> str:
        return self._decode(next_token_id)

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        if not self._stops:
            super().update(new_token_ids, stop_terminated)
            return None
        for count, token_id in enumerate(new_token_ids, 1):
            start = len(self.output_text)
            super().update([token_id], stop_terminated and count == len(new_token_ids))
            if stop := self._find_stop(self.output_text[start:]):
                return stop
        return None

    def _find_stop(self, piece: str) -> str | None:
        is_text = self._reader.read(piece).content == piece
        # The text since the last marker, which is the end of the output.
        self._num_text_chars = self._num_text_chars + len(piece) if is_text else 0
        self.stop_buffer_length = min(self._most_held, self._num_text_chars)
        if not (is_text and piece) or self.num_output_tokens() <= self.min_tokens:
            return None
        reach = min(self._num_text_chars, len(piece) + max(map(len, self._stops)))
        output = self.output_text
        keeps_stop = self.include_stop_str_in_output
        if not (found := check_stop_strings(output[-reach:], len(piece), self._stops, keeps_stop)):
            return None
        if found[1] != -1:
            self.output_text = output[: len(output) - reach + found[1]]
        return str(found[0])


def make_parser(vllm_parser: type, vocabulary: K3Vocabulary) -> type:
    return type("K3Parser", (_K3Parsing, vllm_parser), {"vocabulary": vocabulary})


class _K3Parsing:
    """Overrides of vLLM's `Parser`. One instance reads one answer."""

    vocabulary: K3Vocabulary
    # vLLM's would tokenise the markers for each request, in a way that K3's tokenizer warns of.
    reasoning_parser_cls = None
    _call_id: str | None = None
    _num_reasoning_tokens, _is_counting = 0, True

    @cached_property
    def _reader(self) -> AnswerReader:
        context = CURRENT.get()
        assert context.chat_prompt is not None
        return AnswerReader(context.chat_prompt.is_thinking)

    def adjust_request(self, request: Any) -> Any:
        """`K3Grammars` takes the place of vLLM's grammars for tool calls."""
        return request

    def parse(
        self,
        model_output: str,
        request: Any,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> tuple[str | None, str | None, list[FunctionCall]]:
        piece = self._reader.read(model_output, self._ends(model_output_token_ids))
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
        piece = self._reader.read(delta_text, finished and self._ends(delta_token_ids))
        fields: dict[str, Any] = {}
        if piece.reasoning and request.include_reasoning:
            fields["reasoning"] = piece.reasoning
        if piece.content:
            fields["content"] = piece.content
        if piece.calls and request.tool_choice != "none":
            fields["tool_calls"] = calls = [_call_delta(call) for call in piece.calls]
            self._call_id = calls[-1].id or self._call_id
        if finished and self._reader.is_in_call:
            CURRENT.get().cut_call_id = self._call_id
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


def _call_delta(call: CallPiece) -> DeltaToolCall:
    if call.name is None:
        return DeltaToolCall(index=call.index, function=DeltaFunctionCall(arguments=call.arguments))
    function = DeltaFunctionCall(name=call.name, arguments=call.arguments)
    return DeltaToolCall(index=call.index, id=_new_call_id(), type="function", function=function)


def _new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"

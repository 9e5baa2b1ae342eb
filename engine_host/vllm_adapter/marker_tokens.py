"""Keeps K3's control tokens out of the text of a grammar that names them by id.

To xgrammar a token is its spelling, so `<|close|>` could stand inside any string. vLLM's other
view of the vocabulary has no special tokens at all, not even by id. Here that view spells the
markers with a byte that no text holds.
"""

import re
from copy import copy
from typing import Any

import xgrammar
from vllm.v1 import structured_output
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

_MARKERS = ("<|open|>", "<|close|>", "<|sep|>")
_NEVER_IN_UTF8 = "\xff"  # in a byte-level vocabulary, the byte 0xFF
_TOKEN_ID = re.compile(r"\bToken\(\d+\) ")


class MarkerAwareBackend(XgrammarBackend):
    def compile_grammar(self, request_type: Any, grammar_spec: str, **options: Any) -> Any:
        view = self
        if _TOKEN_ID.search(grammar_spec):
            view = copy(self)
            view.full_vocab_compiler = self.compiler
        return XgrammarBackend.compile_grammar(view, request_type, grammar_spec, **options)

    @staticmethod
    def _filter_special_tokens(tokenizer: Any, whole: Any) -> Any:
        vocabulary = tokenizer.get_vocab()
        is_k3 = all(marker in vocabulary for marker in _MARKERS)
        if not (is_k3 and whole.vocab_type == xgrammar.VocabType.BYTE_LEVEL):
            return XgrammarBackend._filter_special_tokens(tokenizer, whole)
        spellings, special = [""] * whole.vocab_size, tokenizer.added_tokens_decoder
        for token, index in vocabulary.items():
            if token in _MARKERS:
                spellings[index] = _NEVER_IN_UTF8 + token
            elif index < len(spellings) and index not in special:
                spellings[index] = token
        return xgrammar.TokenizerInfo.from_vocab_and_metadata(spellings, whole.dump_metadata())


def use_marker_aware_backend() -> None:
    """For every `StructuredOutputManager` of this process, which takes no class as an argument."""
    structured_output.XgrammarBackend = MarkerAwareBackend

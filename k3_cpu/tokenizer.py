"""The seeded checkpoints' tokenizer, in the form that vLLM's `kimi_k3` renderer asks for."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerFast

from k3_cpu.chat_format import Message, render_chat


class SeededK3Tokenizer(PreTrainedTokenizerFast):
    def apply_chat_template(
        self, conversation: Sequence[Message], tokenize: bool = True, **options: Any
    ) -> list[int] | str:
        ids: list[int] = []
        for piece in render_chat(conversation, **options):
            if isinstance(piece, int):
                ids.append(piece)
            else:
                # Text is its own bytes, so a marker's spelling in it stays text.
                ids.extend(piece.encode(errors="replace"))
        return ids if tokenize else str(self.decode(ids))

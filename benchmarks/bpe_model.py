"""`k3-mini` without weights, and with a tokenizer of K3's kind: BPE, run by tiktoken.

With `k3-mini`'s own, where a token is a byte, 100,000 tokens are a quarter of an agent's text.
"""

import json
import sysconfig
from functools import cached_property
from pathlib import Path

import tiktoken
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from gateway.k3.markup import token_table
from k3_cpu.chat_format import render_chat
from k3_cpu.checkpoints.shapes import SHAPES
from k3_cpu.checkpoints.store import write_tokenizer
from k3_cpu.checkpoints.vocabulary import CONTROL_TOKENS, control_id

FLAGS = [
    "--trust-remote-code",
    "--tokenizer-mode=kimi_k3",
    "--reasoning-parser=kimi_k3",
    "--tool-call-parser=kimi_k3",
    "--enable-auto-tool-choice",
]
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


class SeededK3Tokenizer(PreTrainedTokenizerFast):
    @cached_property
    def _encoding(self):
        ids = {token: i for token, i in self.get_vocab().items() if token not in CONTROL_TOKENS}
        ranks = dict(zip(token_table(list(ids), {}), ids.values(), strict=True))
        return tiktoken.Encoding("bpe", pat_str=_WORDS, mergeable_ranks=ranks, special_tokens={})

    def apply_chat_template(self, conversation, tokenize=True, **options):
        ids = []
        for piece in render_chat(conversation, **options):
            ids += [piece] if isinstance(piece, int) else self._encoding.encode_ordinary(piece)
        return ids if tokenize else self.decode(ids)


def write_model(folder: Path) -> Path:
    """The merges are learnt from Python's own library."""
    learner, shape = ByteLevelBPETokenizer(), SHAPES["k3-mini"]
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    learner.train(list(map(str, sources)), vocab_size=20_000, show_progress=False)
    merges = json.loads(learner.to_str())["model"]["merges"]

    folder.mkdir()
    write_tokenizer(folder, shape.context)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"] | {each: control_id(each) for each in CONTROL_TOKENS}
    for pair in merges:
        vocabulary.setdefault("".join(pair), len(vocabulary))
    tokenizer["model"] |= {"vocab": vocabulary, "merges": merges}
    tokenizer["pre_tokenizer"] = {**tokenizer["pre_tokenizer"], "use_regex": True}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenization_k3.py").write_text(f"from {__name__} import SeededK3Tokenizer\n")
    config = shape.config() | {"vocab_size": len(vocabulary)}
    (folder / "config.json").write_text(json.dumps(config))
    return folder

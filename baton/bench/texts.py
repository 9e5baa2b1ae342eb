"""Token ids for a workload's spans."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from baton.bench.workload import TextSpan

# Ordinary tokens in every vocabulary, including the byte vocabulary of the seeded models.
_FIRST_ID, _LAST_ID = 32, 126


class Texts:
    """Each text is drawn from the seed and its id, unless it is an answer that was recorded."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._tokens: dict[int, NDArray[np.uint32]] = {}

    def record(self, answer: TextSpan, tokens: Sequence[int]) -> None:
        """Later prompts carry these tokens. Drawn ones fill up an answer that ended early."""
        self._tokens[answer.text_id] = np.asarray(tokens, dtype=np.uint32)

    def tokens(self, spans: Iterable[TextSpan]) -> NDArray[np.uint32]:
        return np.concatenate([self._start_of(span) for span in spans])

    def _start_of(self, span: TextSpan) -> NDArray[np.uint32]:
        known = self._tokens.get(span.text_id, np.empty(0, np.uint32))
        if len(known) < span.num_tokens:
            random = np.random.default_rng([self._seed, span.text_id])
            drawn = random.integers(_FIRST_ID, _LAST_ID + 1, span.num_tokens, dtype=np.uint32)
            known = self._tokens[span.text_id] = np.concatenate([known, drawn[len(known) :]])
        return known[: span.num_tokens]

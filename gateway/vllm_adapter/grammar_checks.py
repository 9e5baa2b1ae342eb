"""vLLM's check of a grammar, which parses it, in a process that ends with its client."""

import asyncio
import pickle
import threading
from copy import copy
from functools import partial
from hashlib import sha256
from typing import Any

from cachetools import LRUCache
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.tokenizers.registry import cached_tokenizer_from_config

from cluster_api.fork_server import ForkServer, Handler, OverLimit
from gateway.errors import ApiError

_CACHE_ENTRIES = 4096


class GrammarChecker:
    """Remembers the backend of each grammar that passed, since agents repeat theirs every turn.

    Only the event loop calls it.
    """

    def __init__(self, forks: ForkServer, vllm_config: VllmConfig) -> None:
        self._forks, self._backends = forks, LRUCache[bytes, str](_CACHE_ENTRIES)
        configs = vllm_config.model_config, vllm_config.structured_outputs_config
        forks.set_up(partial(_make_check, *configs))

    async def check(self, given: StructuredOutputsParams) -> StructuredOutputsParams:
        """A copy that names its backend. Raises ApiError or ValueError."""
        grammar, has_left = copy(given), threading.Event()
        grammar._backend = None
        pickled = pickle.dumps(grammar)
        digest = sha256(pickled).digest()
        if (backend := self._backends.get(digest)) is None:
            try:
                backend = await asyncio.wrap_future(self._forks.call(pickled, has_left.is_set))
            except OverLimit as error:
                problem = f"the grammar is too complex: {error} (worker.grammar_seconds)"
                raise ApiError(400, problem) from None
            finally:
                has_left.set()
            self._backends[digest] = backend
        grammar._backend = backend
        return grammar


def _make_check(model_config: Any, structured_outputs_config: Any) -> Handler:
    tokenizer = cached_tokenizer_from_config(model_config)

    def check(pickled: bytes) -> str:
        params = SamplingParams(structured_outputs=pickle.loads(pickled))
        params.verify(model_config, None, structured_outputs_config, tokenizer)
        return str(params.structured_outputs._backend)

    # vLLM and the backends import themselves on first use, which each process would repeat.
    check(pickle.dumps(StructuredOutputsParams(json={"type": "object"})))
    return check

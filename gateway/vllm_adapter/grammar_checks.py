"""The checks that run a client's grammar or schema, in a process that ends with that client."""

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
from gateway.errors import ApiError, invalid
from gateway.k3.validation import FinishedValue, find_violation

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
        grammar = copy(given)
        grammar._backend = None
        pickled = pickle.dumps(grammar)
        digest = sha256(pickled).digest()
        if (backend := self._backends.get(digest)) is None:
            backend = self._backends[digest] = await self._call(pickled, "the grammar")
        grammar._backend = backend
        return grammar

    async def check_value(self, value: FinishedValue) -> None:
        """Raises ApiError if what the model wrote breaks its schema."""
        tool = value.wanted.tool
        subject = f"the model's call of {tool!r}" if tool else "the model's answer"
        if violation := await self._call(value, f"the check of {subject}"):
            problem = "which no grammar enforces: ask again, or relax the schema"
            raise invalid(value.wanted.param, f"{subject} breaks {violation}, {problem}")

    async def _call(self, argument: Any, subject: str) -> Any:
        has_left = threading.Event()
        try:
            return await asyncio.wrap_future(self._forks.call(argument, has_left.is_set))
        except OverLimit as error:
            problem = f"{subject} is too complex: {error} (worker.grammar_seconds)"
            raise ApiError(400, problem) from None
        finally:
            has_left.set()


def _make_check(model_config: Any, structured_outputs_config: Any) -> Handler:
    tokenizer = cached_tokenizer_from_config(model_config)

    def check(given: bytes | FinishedValue) -> str | None:
        if isinstance(given, FinishedValue):
            return find_violation(given)
        params = SamplingParams(structured_outputs=pickle.loads(given))
        params.verify(model_config, None, structured_outputs_config, tokenizer)
        return str(params.structured_outputs._backend)

    # vLLM and the backends import themselves on first use, which each process would repeat.
    check(pickle.dumps(StructuredOutputsParams(json={"type": "object"})))
    return check

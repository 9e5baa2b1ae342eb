"""Compiling grammars within limits. vLLM's own threads have none, and outlive their requests."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from hashlib import sha256
from types import SimpleNamespace
from typing import Any, NamedTuple

import xgrammar
from cachetools import LRUCache
from vllm import SamplingParams, envs
from vllm.config import VllmConfig
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar
from vllm.v1.structured_output.request import get_structured_output_key

from cluster_api.fork_server import ForkServer
from engine_host.vllm_adapter.marker_tokens import use_marker_aware_backend

_MAX_COMPILED_BYTES = 128 << 20
_CONFIG_PARTS = ("model_config", "structured_outputs_config")


class _TrialResult(NamedTuple):
    """What a process that compiled a grammar sends back."""

    backend: str
    key: tuple[Any, str]
    serialized: str = ""
    """Only xgrammar's result can travel. Another backend compiles again, now known to be quick."""
    special_token_ids: tuple[int, ...] = ()
    """They tell which of vLLM's two views of the vocabulary it was compiled for."""


class _Compiled(NamedTuple):
    backend: str
    key: tuple[Any, str]
    context: Any
    num_bytes: int


class GrammarCompiler:
    """Stands in for vLLM's `grammar_init`, and owns the cache of compiled grammars.

    The intake thread calls `start`, which never waits. Each request gets a future that the
    scheduler polls, and a compilation ends when its request does.
    """

    def __init__(self, forks: ForkServer, manager: StructuredOutputManager) -> None:
        use_marker_aware_backend()
        self._forks, self._manager = forks, manager
        self._cache = LRUCache[bytes, _Compiled](
            max(1, envs.VLLM_XGRAMMAR_CACHE_MB << 20), lambda compiled: compiled.num_bytes
        )
        self._lock, self._loader = threading.Lock(), ThreadPoolExecutor(2, "baton-grammar")
        forks.set_up(partial(_TrialCompiler, _describe(manager.vllm_config)))
        # Now, since loading one holds the GIL. If it fails, so do the requests that need it.
        for backend in ("xgrammar", "guidance"):
            self._loader.submit(manager._get_backend, backend).exception()

    def start(self, request: Request) -> None:
        structured = request.structured_output_request
        kind, spec = structured.structured_output_key
        digest = sha256(f"{structured.params._backend} {kind} {spec}".encode()).digest()
        future = structured.grammar = Future[Any]()

        def load(source: _Compiled | Future[_TrialResult]) -> None:
            try:
                if isinstance(source, Future):
                    source = self._keep(digest, source.result())
                structured.params._backend = source.backend
                future.set_result(self._matcher(source, request.sampling_params))
            except Exception as error:
                future.set_exception(error)

        with self._lock:
            compiled = self._cache.get(digest)
        if compiled:
            self._loader.submit(load, compiled)
        else:
            trial = self._forks.call(structured.params, request.is_finished)
            trial.add_done_callback(lambda done: self._loader.submit(load, done))

    def _keep(self, digest: bytes, trial: _TrialResult) -> _Compiled:
        context, num_bytes = None, len(trial.key[1]) + 1024
        if trial.serialized:
            vocabulary = self._vocabularies[trial.special_token_ids]
            context = xgrammar.CompiledGrammar.deserialize_json(trial.serialized, vocabulary)
            num_bytes += context.memory_size_bytes
        compiled = _Compiled(trial.backend, trial.key, context, num_bytes)
        if num_bytes <= self._cache.maxsize:
            with self._lock:
                self._cache[digest] = compiled
        return compiled

    def _matcher(self, compiled: _Compiled, params: SamplingParams) -> Any:
        backend, stop_ids = self._manager._get_backend(compiled.backend), params.all_stop_token_ids
        if compiled.context is None:
            return backend.compile_grammar(*compiled.key, stop_token_ids=stop_ids)
        matcher = xgrammar.GrammarMatcher(
            compiled.context, override_stop_tokens=[*stop_ids] or None
        )
        return XgrammarGrammar(backend.vocab_size, matcher, compiled.context)

    @cached_property
    def _vocabularies(self) -> dict[tuple[int, ...], Any]:
        backend = self._manager._get_backend("xgrammar")
        compilers = backend.compiler, backend.full_vocab_compiler
        views = [compiler.compile_regex("a").tokenizer_info for compiler in compilers]
        return {tuple(view.special_token_ids): view for view in views}


def _describe(vllm_config: VllmConfig) -> SimpleNamespace:
    """As much of it as a backend reads. The rest cannot be pickled once the engine runs."""
    return SimpleNamespace(
        **{name: getattr(vllm_config, name) for name in _CONFIG_PARTS},
        speculative_config=None,
        parallel_config=SimpleNamespace(distributed_executor_backend="uni"),
        scheduler_config=SimpleNamespace(max_num_seqs=1),
    )


class _TrialCompiler:
    """Made in the fork server, and called once in each of its processes."""

    def __init__(self, config: SimpleNamespace) -> None:
        use_marker_aware_backend()
        self._config, self._manager = config, StructuredOutputManager(config)
        self._manager._get_backend("xgrammar")

    def __call__(self, grammar: StructuredOutputsParams) -> _TrialResult:
        config, manager = self._config, self._manager
        if grammar._backend is None:  # it did not come through a gateway
            SamplingParams(structured_outputs=grammar).verify(
                config.model_config, None, config.structured_outputs_config, manager.tokenizer
            )
        backend, key = manager._get_backend(grammar._backend), get_structured_output_key(grammar)
        compiled = backend.compile_grammar(*key)
        mask = xgrammar.allocate_token_bitmask(1, backend.vocab_size)
        compiled.fill_bitmask(mask, 0)
        if not mask.numpy().any():
            raise ValueError("the grammar admits no text")
        if not isinstance(compiled, XgrammarGrammar):
            return _TrialResult(grammar._backend, key)
        if compiled.ctx.memory_size_bytes > _MAX_COMPILED_BYTES:
            raise ValueError(f"the grammar compiles to over {_MAX_COMPILED_BYTES >> 20} MiB")
        special_token_ids = tuple(compiled.ctx.tokenizer_info.special_token_ids)
        return _TrialResult(grammar._backend, key, compiled.ctx.serialize_json(), special_token_ids)

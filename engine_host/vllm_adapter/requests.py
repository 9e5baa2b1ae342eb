"""Turning a router's `Submit` into a request for vLLM, and checking it on the way."""

from typing import Any

import numpy as np
from vllm.renderers import renderer_from_config
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.serial_utils import MsgpackDecoder

from cluster_api.config import Config
from cluster_api.fork_server import ForkServer
from cluster_api.keys import KnownSegments, PrefixKeys, unpack_tokens
from cluster_api.proto.generation_pb2 import GenerateRequest, Sampling
from cluster_api.proto.worker_pb2 import Submit
from cluster_api.sampling import check_sizes, fit_to_runner, without_grammar
from engine_host.roles import PreparedRequest, WorkerRoles
from engine_host.traces import AttemptArrival
from engine_host.vllm_adapter.engine import VllmEngine
from engine_host.vllm_adapter.grammars import GrammarCompiler
from kv_transfer.scheduler.offers import first_offered_row
from kv_transfer.scheduler.request_state import RequestSnapshotState
from kv_transfer.scheduler.retention import Reason, plan_cuts, plan_loose_rungs


class RequestBuilder:
    """Owns vLLM's input processor. It runs off the engine's thread, as vLLM's own does.

    It touches nothing that a step does, so a request that it refuses leaves no trace.
    """

    def __init__(
        self, config: Config, engine: VllmEngine, roles: WorkerRoles, forks: ForkServer
    ) -> None:
        self._config, self._core, self._roles = config, engine.core, roles
        self._model = engine.vllm_config.model_config
        self._processor = InputProcessor(
            engine.vllm_config, renderer_from_config(engine.vllm_config)
        )
        is_cpu = engine.is_cpu
        ladder = config.retention.ladder_min_tokens
        ladder = (256 if is_cpu else 8192) if ladder is None else ladder
        # A GPU's kernel writes one state in a pass, so a rung takes what place is left for it.
        self._exact_ladder, self._loose_ladder = (ladder, 0) if is_cpu else (0, ladder)
        grammars = engine.core.structured_output_manager
        grammars.grammar_init = GrammarCompiler(forks, grammars).start  # vLLM takes no other class
        self._decoder = MsgpackDecoder(EngineCoreRequest)
        self._segments = KnownSegments()

    def prepare(self, submit: Submit) -> PreparedRequest:
        """Raises for anything that is the request's own fault."""
        given, arrival = submit.request, AttemptArrival.of(submit.request)
        prompt, outputs = unpack_tokens(given.packed_token_ids), list(given.output_token_ids)
        tokens = np.concatenate([prompt, np.array(outputs, np.uint32)])
        role = self._roles.of(submit)
        plan = role.plan(len(prompt), len(outputs))
        self._check_tokens(tokens, plan.num_prompt_tokens + plan.num_output_tokens, submit)
        outputs = outputs[: plan.num_output_tokens]
        core_request = self._core_request(given, prompt)
        core_request.request_id, core_request.priority = submit.attempt_id, given.priority
        core_request.client_index = 0
        params = core_request.sampling_params
        fit_to_runner(params, self._model.max_model_len - len(prompt))
        if not plan.is_answer_wanted:
            core_request.prompt_token_ids = tokens[: plan.num_prompt_tokens].view(np.int32)
            core_request.sampling_params = SamplingParams(max_tokens=1, temperature=0)
        elif len(outputs) >= params.max_tokens:
            raise ValueError("output_token_ids already reaches max_tokens")
        elif params.seed is None and given.sampling.HasField("seed"):
            params.seed = given.sampling.seed
            vars(params).pop("sampling_type", None)  # a cached property of the seed
        if outputs:
            params.prompt_logprobs, params.skip_reading_prefix_cache = None, False

        request, _ = self._core.preprocess_add_request(core_request)
        request.append_output_token_ids(outputs)
        request.prefill_stats = None  # asserts that a hit lies within the prompt

        # The worker's own probes are prepared on another thread.
        keys = PrefixKeys.of_request(given, None if submit.is_probe else self._segments)
        interval = self._config.retention.interval_tokens
        ladder = self._exact_ladder or self._loose_ladder
        state = RequestSnapshotState(
            keys,
            cuts=plan_cuts(len(prompt), given.checkpoints, interval, self._exact_ladder, ladder),
            rungs=plan_loose_rungs(len(prompt), self._loose_ladder),
            pull=submit.pull if submit.HasField("pull") else None,
            export_lease_id=submit.export_lease_id,
            next_offered_row=first_offered_row(submit.num_held_rows, plan.num_prompt_tokens),
            is_probe=submit.is_probe,
        )
        if submit.is_probe:  # or testing the fabric would evict sessions
            state.cuts, state.rungs = dict.fromkeys(given.checkpoints, Reason.CHECKPOINT), {}
        prefix_key = keys.at(len(tokens) - 1)
        return PreparedRequest(request, state, role, prefix_key, arrival, submit.min_resumed_tokens)

    def _check_tokens(self, tokens: Any, num_fed: int, submit: Submit) -> None:
        if num_fed < 1 or not submit.request.packed_token_ids:
            raise ValueError("the prompt is empty")
        if len(tokens) >= self._model.max_model_len:
            limit = self._model.max_model_len
            raise ValueError(
                f"{len(tokens)} tokens leave no room in the maximum context length of {limit}"
            )
        if tokens.max() >= self._model.get_vocab_size():
            raise ValueError(f"token id {tokens.max()} is out of vocabulary")
        if submit.HasField("pull") and not 0 < submit.pull.num_tokens < num_fed:
            raise ValueError("a pull must leave at least one token to compute")

    def _core_request(self, given: GenerateRequest, prompt: Any) -> EngineCoreRequest:
        if given.engine_request:
            core_request = self._decoder.decode(list(given.engine_request))
            core_request.prompt_token_ids = prompt.view(np.int32)
            check_sizes(core_request.sampling_params)
            # The gateway checked these against its own flags, which may differ from this engine's.
            core_request.sampling_params.verify(self._model, None, None, None)
            return core_request
        engine_input = {"type": "token", "prompt_token_ids": prompt.tolist()}
        params = _sampling_params(given.sampling)
        check_sizes(params)
        plain = without_grammar(params)
        core_request = self._processor.process_inputs("", engine_input, plain, ("generate",))
        core_request.sampling_params.structured_outputs = params.structured_outputs
        core_request.reasoning_ended = True  # or a grammar would wait for K3 to stop thinking
        return core_request


def _sampling_params(sampling: Sampling) -> SamplingParams:
    fields: dict[str, Any] = {field.name: value for field, value in sampling.ListFields()}
    schema, regex = fields.pop("json_schema", None), fields.pop("regex", None)
    if sampling.WhichOneof("grammar"):
        fields["structured_outputs"] = StructuredOutputsParams(json=schema, regex=regex)
    fields["stop_token_ids"] = list(sampling.stop_token_ids)
    fields["logit_bias"] = dict(sampling.logit_bias) or None
    return SamplingParams(**{"max_tokens": None, **fields}, detokenize=False)

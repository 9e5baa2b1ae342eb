"""vLLM's handlers, built over the router, with the gateway's own renderer and parser."""

from dataclasses import dataclass
from typing import Any

from starlette.datastructures import State
from vllm.config import ModelConfig, VllmConfig
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.renderers.kimi_k3 import KimiK3Renderer
from vllm.renderers.registry import RENDERER_REGISTRY
from vllm.tokenizers.registry import cached_tokenizer_from_config, tokenizer_args_from_config
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from cluster_api.config.gateway import GatewayConfig, Limits
from cluster_api.fork_server import ForkServer
from cluster_api.model_identity import identify_model
from gateway.streams import TokenStreams
from gateway.vllm_adapter.engine import GatewayEngine
from gateway.vllm_adapter.engine_client import RouterClient
from gateway.vllm_adapter.flags import frontend_config
from gateway.vllm_adapter.grammar_checks import GrammarChecker
from gateway.vllm_adapter.k3_parser import K3Vocabulary, make_parser
from gateway.vllm_adapter.k3_renderer import K3Renderer
from gateway.vllm_adapter.prompt_echo import set_prompts_aside
from gateway.vllm_adapter.renderer import CheckedRendering


@dataclass(frozen=True)
class Serving:
    """What every call of one process shares."""

    limits: Limits
    engine: GatewayEngine
    handlers: State
    is_k3: bool


async def build_serving(
    config: GatewayConfig, args: Any, forks: ForkServer, streams: TokenStreams
) -> Serving:
    vllm_config = frontend_config(args)
    streams.relay.announce(_identify(vllm_config.model_config))
    renderer, vocabulary = _make_renderer(vllm_config, config), None
    if isinstance(renderer, K3Renderer):
        await renderer.check_encoder()
        args.reasoning_effort_map = renderer.nearest_efforts | (args.reasoning_effort_map or {})
        parses_calls = args.tool_call_parser and args.enable_auto_tool_choice
        if parses_calls or vllm_config.structured_outputs_config.reasoning_parser:
            vocabulary = renderer.vocabulary
    grammars = GrammarChecker(forks, vllm_config)
    engine = GatewayEngine(
        vllm_config, RouterClient(streams), renderer, grammars, vocabulary, args.tool_strict_level
    )
    set_prompts_aside()
    handlers = State()
    await init_app_state(engine, handlers, args, ("generate",))
    for handler in (handlers.openai_serving_chat, handlers.anthropic_serving_messages):
        # Its search for a LoRA reads the whole history before any of it has been checked.
        handler._get_active_default_mm_loras = lambda _: None
    if vocabulary:
        _use_k3_parser(handlers, vocabulary)
    return Serving(config.limits, engine, handlers, isinstance(renderer, K3Renderer))


def _identify(model: ModelConfig) -> dict[str, str]:
    tokenizer = cached_tokenizer_from_config(model)
    config = get_hf_file_to_dict("config.json", model.model, model.revision) or {}
    return identify_model(config, None if tokenizer is None else tokenizer.get_vocab())


def _make_renderer(vllm_config: VllmConfig, config: GatewayConfig) -> CheckedRendering:
    """A subclass of the renderer that vLLM would choose for this model."""
    tokenizer = cached_tokenizer_from_config(vllm_config.model_config)
    mode, *_ = tokenizer_args_from_config(vllm_config.model_config)
    stock = RENDERER_REGISTRY.load_renderer_cls(mode)
    if issubclass(stock, KimiK3Renderer):
        return K3Renderer(vllm_config, tokenizer, config)
    checked: type[CheckedRendering] = type("CheckedRenderer", (CheckedRendering, stock), {})
    return checked(vllm_config, tokenizer, config)


def _use_k3_parser(handlers: State, vocabulary: K3Vocabulary) -> None:
    """Each handler composes its own parser class from the flags, and takes none as an argument."""
    parser = make_parser(handlers.online_renderer.parser, vocabulary)
    handlers.online_renderer.parser = handlers.openai_serving_responses.parser = parser
    handlers.openai_serving_chat.parser_cls = parser
    handlers.anthropic_serving_messages.parser_cls = parser

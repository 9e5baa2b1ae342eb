"""vLLM's handlers, built without an engine, with the gateway's own parts put in."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import State
from vllm.config import DeviceConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.renderers.kimi_k3 import KimiK3Renderer
from vllm.utils.argparse_utils import FlexibleArgumentParser

from cluster_api.config import Config
from cluster_api.config.gateway import GatewayConfig
from cluster_api.errors import UserError
from gateway.conversation import images_of, read_conversation
from gateway.engine import Engine
from gateway.engine_client import RouterClient
from gateway.errors import invalid
from gateway.k3.parser import Vocabulary, make_parser
from gateway.k3.renderer import K3Renderer
from gateway.token_ids import by_largest

_DEFAULT_FLAGS = (
    "--enable-prompt-tokens-details",
    "--disable-log-stats",
    "--mm-processor-cache-gb=0",  # it assumes that one engine receives every request
)
_REPLACED_FLAGS = {
    "api_key": "security.api_key",
    "ssl_certfile": "security.tls",
    "allowed_media_domains": "gateway.image_domains",
}
_NEAREST_EFFORTS = {"minimal": "low", "medium": "high", "xhigh": "max"}


@dataclass(frozen=True)
class Frontend:
    config: GatewayConfig
    engine: Engine
    handlers: State
    is_k3: bool


def parse_flags(config: Config, flags: Sequence[str]) -> Any:
    parser = make_arg_parser(FlexibleArgumentParser(add_help=False))
    name = f"--served-model-name={config.model_name}"
    args, unknown = parser.parse_known_args([*_DEFAULT_FLAGS, name, *flags])
    if unknown:
        raise UserError(f"vLLM's frontend does not take {' '.join(unknown)}")
    for flag, setting in _REPLACED_FLAGS.items():
        if getattr(args, flag):
            raise UserError(f"--{flag.replace('_', '-')} has no effect here: set {setting}")
    args.allowed_media_domains = config.gateway.image_domains or None
    os.environ["VLLM_MEDIA_URL_ALLOW_REDIRECTS"] = "0"  # or a listed host could point anywhere
    return args


def frontend_config(args: Any) -> VllmConfig:
    """The model's description alone: no device, weights or cache."""
    engine_args = AsyncEngineArgs.from_cli_args(args)
    model_config = engine_args.create_model_config()
    model_config.quantization = None  # vLLM would check it against this machine's device
    structured = engine_args.structured_outputs_config
    structured.reasoning_parser = engine_args.reasoning_parser or structured.reasoning_parser
    engine_args._set_default_reasoning_config_args()
    vllm_config = VllmConfig(
        model_config=model_config,
        device_config=DeviceConfig("cpu"),
        structured_outputs_config=structured,
        reasoning_config=engine_args.reasoning_config,
    )
    # Or vLLM would name images by a counter, not by their content, and keys would collide.
    vllm_config.cache_config.enable_prefix_caching = True
    return vllm_config


async def build_frontend(config: GatewayConfig, args: Any, client: RouterClient) -> Frontend:
    engine, handlers = Engine(frontend_config(args), client), State()
    renderer = engine.renderer
    renderer.validate_token_ids = by_largest(renderer.validate_token_ids)
    is_k3 = isinstance(renderer, KimiK3Renderer)
    if is_k3:
        nearest = {k: v for k, v in _NEAREST_EFFORTS.items() if k not in renderer._thinking_efforts}
        args.reasoning_effort_map = nearest | (args.reasoning_effort_map or {})
    await init_app_state(engine, handlers, args, ("generate",))
    render = await _fit_k3(config, engine, handlers) if is_k3 else renderer.render_messages_async

    async def render_checked(given: Sequence[Any], params: Any) -> Any:
        messages = read_conversation(given, config)
        if not engine.model_config.supports_multimodal_inputs and images_of(messages):
            raise invalid("messages", "this model does not take images")
        if not is_k3:  # its tools are all declared at the top
            messages = [message for message in messages if "tools" not in message]
        return await render(messages, params)

    renderer.render_messages_async = render_checked
    return Frontend(config, engine, handlers, is_k3)


async def _fit_k3(config: GatewayConfig, engine: Engine, handlers: State) -> Any:
    vocabulary = Vocabulary(engine.renderer.tokenizer)
    if vllm_parser := handlers.online_renderer.parser:
        parser, engine.k3_vocabulary = make_parser(vllm_parser, vocabulary), vocabulary
        handlers.online_renderer.parser = handlers.openai_serving_responses.parser = parser
        handlers.openai_serving_chat.parser_cls = parser
        handlers.anthropic_serving_messages.parser_cls = parser
    renderer = K3Renderer(engine.renderer, vocabulary, config.token_cache_bytes)
    await renderer.check_encoder()
    return renderer.render

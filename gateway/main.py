"""The gateway's process: vLLM's own app, less the routes that reach into an engine."""

from collections.abc import Sequence
from typing import Any

import uvicorn
from vllm.config import DeviceConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.utils.argparse_utils import FlexibleArgumentParser

from cluster_api.config import Config
from cluster_api.errors import UserError
from gateway.auth import guard_app
from gateway.cluster_routes import cluster_routes
from gateway.engine_client import RouterClient, build_async_llm
from gateway.middleware import PlacementMiddleware

ALLOWED_PATHS = {
    "/health",
    "/metrics",
    "/tokenize",
    "/detokenize",
    "/v1/models",
    "/v1/completions",
    "/v1/chat/completions",
}
_DEFAULT_FLAGS = (
    "--enable-prompt-tokens-details",
    "--disable-fastapi-docs",
    "--disable-log-stats",
    "--mm-processor-cache-gb=0",  # it assumes that one engine receives every request
)


async def run_gateway(config: Config, flags: Sequence[str]) -> None:
    parser = make_arg_parser(FlexibleArgumentParser(add_help=False))
    name = f"--served-model-name={config.model_name}"
    args, unknown = parser.parse_known_args([*_DEFAULT_FLAGS, name, *flags])
    if unknown:
        raise UserError(f"vLLM's frontend does not take {' '.join(unknown)}")
    vllm_config = _frontend_config(args)
    client = RouterClient(config)
    engine = build_async_llm(vllm_config, client)
    app = build_app(args, ("generate",), vllm_config.model_config)
    await init_app_state(engine, app.state, args, ("generate",))
    app.router.routes[:] = [r for r in app.router.routes if getattr(r, "path", "") in ALLOWED_PATHS]
    guard_app(app, config)
    app.include_router(cluster_routes(client.relay))
    settings = uvicorn.Config(
        PlacementMiddleware(app),
        host=config.host,
        port=config.port,
        access_log=False,
        log_level="warning",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=2,
    )
    await uvicorn.Server(settings).serve()


def _frontend_config(args: Any) -> VllmConfig:
    """The model's description alone: no device, weights or cache."""
    engine_args = AsyncEngineArgs.from_cli_args(args)
    model_config = engine_args.create_model_config()
    model_config.quantization = None  # vLLM would check it against this machine's device
    structured = engine_args.structured_outputs_config
    structured.reasoning_parser = engine_args.reasoning_parser or structured.reasoning_parser
    return VllmConfig(
        model_config=model_config,
        device_config=DeviceConfig("cpu"),
        structured_outputs_config=structured,
    )

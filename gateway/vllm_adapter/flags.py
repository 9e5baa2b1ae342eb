"""From the gateway's settings and vLLM's flags to the configuration of vLLM's frontend."""

import os
from collections.abc import Sequence
from typing import Any

from vllm.config import DeviceConfig, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from cluster_api.config import Config
from cluster_api.errors import UserError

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

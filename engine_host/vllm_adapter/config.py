"""vLLM's configuration, from a role's defaults and the operator's flags."""

import os
from collections.abc import Sequence

from vllm.config import KVTransferConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from cluster_api.config import Config
from cluster_api.errors import UserError
from engine_host.profile import RoleProfile
from engine_host.vllm_adapter.ray_ranks import join_placement_group
from kv_transfer.vllm_adapter.regions import refuse_inexact_parallelism

_REQUIRED_FLAGS = ("--enable-prefix-caching", "--scheduling-policy=priority")


def build_vllm_config(config: Config, profile: RoleProfile, flags: Sequence[str]) -> VllmConfig:
    os.environ.setdefault("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    # On every node: a pipeline's last stage, which samples, may be on a follower.
    os.environ.setdefault("VLLM_COMPUTE_NANS_IN_LOGITS", "1")
    defaults = profile.cpu_flags if current_platform.is_cpu() else profile.gpu_flags
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))
    parsed, unknown = parser.parse_known_args([*_REQUIRED_FLAGS, *defaults, *flags])
    if unknown := unknown and _without_frontend_flags(unknown):
        raise UserError(f"vLLM's engine does not take {' '.join(unknown)}")
    args = EngineArgs.from_cli_args(parsed)
    if args.kv_transfer_config or args.scheduler_cls or not args.enable_prefix_caching:
        raise UserError(
            "--kv-transfer-config, --scheduler-cls and --no-enable-prefix-caching "
            "would replace parts of Baton"
        )
    num_ranks = args.tensor_parallel_size * args.pipeline_parallel_size
    if num_ranks == args.nnodes == 1 and args.data_parallel_size > 1:
        # vLLM would give each data-parallel rank's model a second process.
        args.distributed_executor_backend = args.distributed_executor_backend or "uni"
    if current_platform.is_cuda() and args.worker_cls == "auto":
        args.worker_cls = "engine_host.vllm_adapter.prompt_graphs.runner.PromptGraphWorker"
    config = config.model_copy(update={"host_cache": config.host_cache.for_role(profile.role)})
    args.kv_transfer_config = KVTransferConfig(
        kv_connector="SnapshotConnector",
        kv_connector_module_path="kv_transfer.vllm_adapter.connector",
        kv_role="kv_both",  # only a consumer's frees wait for the step in flight
        kv_load_failure_policy="recompute",
        kv_connector_extra_config={"baton": config.for_ranks()},
    )
    vllm_config = args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    refuse_inexact_parallelism(vllm_config)
    join_placement_group(config.ray, vllm_config)
    return vllm_config


def _without_frontend_flags(flags: list[str]) -> list[str]:
    """`baton up` gives one list of flags to the engines and the gateway."""
    from vllm.entrypoints.common.cli_args import FrontendArgs

    parser = FrontendArgs.add_cli_args(FlexibleArgumentParser(add_help=False))
    addresses = [flag for flag in flags if flag.partition("=")[0] in ("--host", "--port")]
    return [*addresses, *parser.parse_known_args(flags)[1]]

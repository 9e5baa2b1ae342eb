"""vLLM's `EngineCore` in this process, with our scheduler and connector.

A process of its own would cost another gigabyte and a hop for every token. The host drives the
steps itself, so it reaches the scheduler directly.
"""

import logging
import os
import threading
import time
from collections.abc import Sequence
from functools import partial

from vllm.config import KVTransferConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from cluster_api.config import Config
from cluster_api.errors import UserError
from engine_host.profile import RoleProfile
from engine_host.step_policy import StepPolicy
from engine_host.vllm_adapter.data_parallel import DataParallelGroup
from engine_host.vllm_adapter.ray_ranks import join_placement_group
from engine_host.vllm_adapter.scheduler import AsyncPolicyScheduler, PolicyScheduler
from kv_transfer.vllm_adapter.regions import refuse_inexact_parallelism

logger = logging.getLogger(__name__)

_REQUIRED_FLAGS = ("--enable-prefix-caching", "--scheduling-policy=priority")
_LEAVING_POLL_SECONDS = 0.005
_DEAD_RANK_SECONDS = 10.0


def build_vllm_config(config: Config, profile: RoleProfile, flags: Sequence[str]) -> VllmConfig:
    os.environ.setdefault("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    defaults = profile.cpu_flags if current_platform.is_cpu() else profile.gpu_flags
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))
    parsed, unknown = parser.parse_known_args([*_REQUIRED_FLAGS, *defaults, *flags])
    if unknown:
        raise UserError(f"vLLM's engine does not take {' '.join(unknown)}")
    args = EngineArgs.from_cli_args(parsed)
    if args.kv_transfer_config or args.scheduler_cls or not args.enable_prefix_caching:
        raise UserError(
            "--kv-transfer-config, --scheduler-cls and --no-enable-prefix-caching "
            "would replace parts of Baton"
        )
    if args.tensor_parallel_size == args.nnodes == 1 and args.data_parallel_size > 1:
        # vLLM would give each data-parallel rank's model a second process.
        args.distributed_executor_backend = args.distributed_executor_backend or "uni"
    if config.worker.prompt_graphs and current_platform.is_cuda() and args.worker_cls == "auto":
        args.worker_cls = "engine_host.vllm_adapter.prompt_graphs.runner.PromptGraphWorker"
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


class VllmEngine:
    """Use it from the thread that made it: torch's device and stream belong to a thread."""

    def __init__(self, vllm_config: VllmConfig, policy: StepPolicy) -> None:
        self.vllm_config, scheduling = vllm_config, vllm_config.scheduler_config
        scheduler = AsyncPolicyScheduler if scheduling.async_scheduling else PolicyScheduler
        scheduling.scheduler_cls = partial(scheduler, step_policy=policy)
        parallel = vllm_config.parallel_config
        self.group = DataParallelGroup(parallel) if parallel.data_parallel_size > 1 else None
        self.core = EngineCore(
            vllm_config, Executor.get_class(vllm_config), True, self._on_rank_death
        )
        self.scheduler: PolicyScheduler = self.core.scheduler
        self._has_dead_rank = False

    @property
    def has_work(self) -> bool:
        if self._has_dead_rank:
            raise RuntimeError("a rank of this engine has died")
        is_called = self.group is not None and self.group.is_due
        return bool(is_called or self.scheduler.has_requests() or self.has_step_in_flight)

    @property
    def has_step_in_flight(self) -> bool:
        return bool(self.core.batch_queue)

    def step(self) -> tuple[list[EngineCoreOutput], bool]:
        """The outputs of a step that ended, if any, and whether the model began another."""
        group = self.group if self.group and self.group.before_step(self._needs_model) else None
        outputs, did_compute = self.core.step_fn()
        self.core.post_step(did_compute)
        if group:
            if not did_compute:
                self.core.execute_dummy_batch()
            group.after_step(self._needs_model)
            did_compute = True
        return [one for batch in (outputs or {}).values() for one in batch.outputs], did_compute

    def leave_group(self, seconds: float) -> None:
        """Keep stepping until the other ranks can leave too: they cannot run without this one."""
        deadline = time.monotonic() + seconds
        while self.group and not self.group.are_all_leaving and time.monotonic() < deadline:
            self.group.is_leaving = True
            if not self.step()[1]:
                time.sleep(_LEAVING_POLL_SECONDS)

    def close(self) -> None:
        """Never raises, which would hide the error that ended the worker."""
        try:
            self.core.shutdown()
        except Exception as error:
            logger.warning("vLLM did not shut down cleanly (%s)", error)

    @property
    def _needs_model(self) -> bool:
        return bool(self.scheduler.has_unfinished_requests() or self.scheduler.replays.is_due)

    def _on_rank_death(self) -> None:
        self._has_dead_rank = True
        # Under vLLM's Ray executor, a step in flight goes on waiting for that rank.
        deadline = threading.Timer(_DEAD_RANK_SECONDS, os._exit, [1])
        deadline.daemon = True
        deadline.start()

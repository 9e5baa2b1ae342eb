"""A node that runs some of the ranks of an engine whose scheduler is on node 0."""

import signal
from collections.abc import Sequence

from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from cluster_api.config import Config
from cluster_api.errors import UserError
from engine_host.profile import RoleProfile
from engine_host.vllm_adapter.config import build_vllm_config


def run_follower(config: Config, profile: RoleProfile, flags: Sequence[str]) -> None:
    """Returns when its ranks have ended."""
    try:
        executor = MultiprocExecutor(
            build_vllm_config(config, profile, flags), monitor_workers=False
        )
    except ValueError as error:
        raise UserError(f"vLLM cannot start: {error}") from error
    # Every node of a group is told to stop at once, and node 0 needs these ranks while it drains.
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(round(config.health.drain_seconds) + 5))
    try:
        executor.start_worker_monitor(inline=True)
    finally:
        executor.shutdown()

"""A worker's process, from start to exit."""

import logging
import os
import secrets
import signal
import time
from collections.abc import Sequence

from cluster_api.config import Config
from cluster_api.errors import UserError
from cluster_api.fork_server import ForkServer
from cluster_api.telemetry import serve_metrics
from engine_host.host import EngineHost
from engine_host.profile import RoleProfile
from engine_host.roles import LoadRoles
from engine_host.server import start_server
from engine_host.step_policy import StepPolicy
from engine_host.vllm_adapter.config import build_vllm_config
from engine_host.vllm_adapter.engine import VllmEngine
from engine_host.vllm_adapter.identity import engine_identity
from engine_host.vllm_adapter.metrics import VllmMetrics
from engine_host.vllm_adapter.requests import RequestBuilder

logger = logging.getLogger(__name__)

# After SIGINT, for the other data-parallel ranks to stop too. They meet once a second.
_LEAVING_SECONDS = 2.0


def run_worker(
    config: Config,
    profile: RoleProfile,
    policy: StepPolicy,
    load_roles: LoadRoles,
    flags: Sequence[str],
) -> None:
    forks = ForkServer(config.worker.grammar_seconds)
    metrics_url = serve_metrics(config, config.worker.metrics_port)
    worker_id = f"{config.worker.name or profile.role}-{secrets.token_hex(4)}"
    try:
        engine = VllmEngine(build_vllm_config(config, profile, flags), policy, worker_id)
    except (ValueError, MemoryError) as error:
        logger.debug("the engine did not start", exc_info=True)
        cause = getattr(error, "cause", error)  # Ray's own message is a whole traceback
        raise UserError(f"vLLM cannot start: {' '.join(str(cause).split())}") from error
    try:
        hello = engine.describe()
        hello.role, hello.pid, hello.metrics_url = profile.role, os.getpid(), metrics_url
        hello.lease_seconds, hello.transport = (
            config.transfer.lease_seconds,
            config.transfer.protocol,
        )
        hello.model_identity.update(engine_identity(engine.vllm_config.model_config))
        hello.max_prefill_share = config.decode.prefill_share
        if config.telemetry.vllm_metrics:
            vllm_metrics = VllmMetrics(engine.vllm_config)
            engine.add_observer(vllm_metrics)
            engine.snapshots.add_observer(vllm_metrics)
        builder = RequestBuilder(config, engine, load_roles(engine), forks)
        host = EngineHost(config, engine, hello, builder.prepare, policy.observe)
        started = time.monotonic()
        host.warm_up()
        logger.info("warmed up in %.1f s", time.monotonic() - started)
        signal.signal(signal.SIGINT, lambda *_: host.stop())
        signal.signal(signal.SIGTERM, lambda *_: host.call(host.drain))
        hang_up = start_server(config, host, builder.prepare)
        logger.info("%s is serving on port %d", hello.worker_id, config.worker.port)
        host.run()
        # Closing the engine can take long. A router that was still connected would take that for
        # a hang, and distrust what this worker has just written to the pool.
        hang_up()
        engine.leave_group(_LEAVING_SECONDS)
    finally:
        engine.close()

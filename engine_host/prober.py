"""Running probes beside users' requests, out of sight of load, cache and usage figures."""

import logging
from collections.abc import Sequence
from itertools import chain

from vllm.v1.request import RequestStatus

from cluster_api.proto.generation_pb2 import Output
from cluster_api.proto.worker_pb2 import Load, Submit
from engine_host.attempts import EngineAttempts
from engine_host.probes import PROBE_PREFIX
from engine_host.session import RouterSession
from engine_host.vllm_adapter.engine import VllmEngine
from engine_host.vllm_adapter.requests import RequestBuilder
from kv_transfer.scheduler.retention import Reason

logger = logging.getLogger(__name__)


class Prober:
    """Runs one round at a time, on the engine's thread."""

    def __init__(
        self, engine: VllmEngine, attempts: EngineAttempts, builder: RequestBuilder
    ) -> None:
        self._scheduler, self._attempts, self._builder = engine.scheduler, attempts, builder
        self._session = RouterSession(lambda report: None)
        # Data-parallel ranks share their experts' batches, and each sees only its own requests.
        self._has_peers = engine.vllm_config.parallel_config.data_parallel_size > 1
        self.is_running = False
        self.ran_alone = False
        """Whether the latest round has had the engine to itself."""

    def start(self, submits: Sequence[Submit]) -> None:
        self.is_running, self.ran_alone = True, not self._has_peers and self._is_alone()
        for submit in submits:
            try:
                prepared = self._builder.prepare(submit)
            except Exception as error:
                logger.warning("the engine's settings rule out a probe: %s", error)
                continue
            prepared.turn.is_probe = True
            prepared.turn.cuts = dict.fromkeys(submit.request.checkpoints, Reason.CHECKPOINT)
            self._attempts.submit(self._session, prepared)

    def take_outputs(self) -> list[Output] | None:
        """A round's outputs, once, when it has ended. Call after every step."""
        if self.is_running and self.ran_alone:
            self.ran_alone = self._is_alone()
        if not self.is_running or self._attempts.of_session(self._session):
            return None
        ended, self._session = self._session, RouterSession(lambda report: None)
        self.is_running = False
        for lease_id in ended.lease_ids:
            self._scheduler.end_lease(lease_id)
        return list(ended.report.outputs)

    def discount(self, load: Load) -> None:
        """Take the running probes out of `load`."""
        if not self.is_running:
            return
        block_bytes = load.capacity_bytes // (len(self._scheduler.tables.pool.blocks) - 1)
        for attempt_id in self._attempts.of_session(self._session):
            request = self._scheduler.requests[attempt_id]
            if request.status == RequestStatus.RUNNING:
                load.num_running -= 1
            else:
                load.num_waiting -= 1
            tables = self._scheduler.kv_cache_manager.get_blocks(attempt_id).blocks
            num_blocks = sum(not block.is_null for table in tables for block in table)
            load.used_bytes -= min(load.used_bytes, num_blocks * block_bytes)

    def _is_alone(self) -> bool:
        """A request that came and went within the last step is still among the finished."""
        present = chain(self._scheduler.requests, self._scheduler.finished_req_ids)
        return all(request_id.startswith(PROBE_PREFIX) for request_id in present)

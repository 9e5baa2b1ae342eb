"""Running probes beside users' requests, out of sight of load, cache and usage figures."""

import logging
from collections.abc import Sequence

from cluster_api.proto.generation_pb2 import Output
from cluster_api.proto.worker_pb2 import Load, Submit
from engine_host.attempts import EngineAttempts
from engine_host.engine import InferenceEngine
from engine_host.probes import PROBE_PREFIX
from engine_host.roles import Prepare
from engine_host.session import RouterSession

logger = logging.getLogger(__name__)


class Prober:
    """Owns the probes in the engine, one round at a time, on the engine's thread.

    A round ends every lease that it took, and routers never see its load.
    """

    def __init__(self, engine: InferenceEngine, attempts: EngineAttempts, prepare: Prepare) -> None:
        self._engine, self._attempts, self._prepare = engine, attempts, prepare
        self._session = RouterSession(lambda report: None)
        # Data-parallel ranks share their experts' batches, and each sees only its own requests.
        self._has_peers = engine.group is not None
        self.is_running = False
        self.ran_alone = False
        """Whether the latest round has had the engine to itself."""

    def start(self, submits: Sequence[Submit]) -> None:
        self.is_running, self.ran_alone = True, not self._has_peers and self._is_alone()
        for submit in submits:
            try:
                prepared = self._prepare(submit)
            except Exception as error:
                logger.warning("the engine's settings rule out a probe: %s", error)
                continue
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
            self._engine.snapshots.end_lease(lease_id)
        return list(ended.report.outputs)

    def discount(self, load: Load) -> None:
        """Take the running probes out of `load`."""
        if not self.is_running:
            return
        for attempt_id in self._attempts.of_session(self._session):
            if self._engine.is_running(attempt_id):
                load.num_running -= 1
            else:
                load.num_waiting -= 1
            num_bytes = self._engine.snapshots.num_bytes_of(attempt_id)
            load.used_bytes -= min(load.used_bytes, num_bytes)

    def _is_alone(self) -> bool:
        present = self._engine.recent_request_ids()
        return all(request_id.startswith(PROBE_PREFIX) for request_id in present)

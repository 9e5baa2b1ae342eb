"""The worker protocol's gRPC server, on a thread beside the engine's."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import uvloop
from grpc_health.v1 import health, health_pb2_grpc

from cluster_api.channels import open_server
from cluster_api.config import Config
from cluster_api.errors import error_output
from cluster_api.outbox import Outbox
from cluster_api.proto.generation_pb2 import Error
from cluster_api.proto.worker_pb2 import Commands, Report
from cluster_api.proto.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from engine_host.host import EngineHost
from engine_host.roles import Prepare
from engine_host.session import RouterSession

logger = logging.getLogger(__name__)

_HEALTH_SECONDS = 0.5


class WorkerService(WorkerServicer):
    """Owns the routers' streams, on the gRPC thread, and the intake thread that checks submits.

    It reaches the engine only through `EngineHost.call`, and keeps each router's commands in order.
    """

    def __init__(self, host: EngineHost, prepare: Prepare) -> None:
        self._host, self._prepare = host, prepare
        # One thread, so that commands keep their order while a grammar is being checked.
        self._intake = ThreadPoolExecutor(1, "baton-intake")
        self._outboxes: set[Outbox[Report]] = set()

    def hang_up(self) -> None:
        """Each stream ends after its last report."""
        for outbox in self._outboxes:
            outbox.close()

    async def Session(
        self, request_iterator: AsyncIterator[Commands], context: Any
    ) -> AsyncIterator[Report]:
        loop, outbox = asyncio.get_running_loop(), Outbox[Report]()

        def send(report: Report) -> None:
            loop.call_soon_threadsafe(outbox.put, report)

        session = RouterSession(send)
        self._host.call(partial(self._host.open, session))
        reader = asyncio.create_task(self._read(session, request_iterator))
        reader.add_done_callback(lambda _: outbox.close())
        self._outboxes.add(outbox)
        try:
            async for reports in outbox.batches():
                for report in reports:
                    yield report
        finally:
            reader.cancel()
            self._outboxes.remove(outbox)
            self._intake.submit(self._host.call, partial(self._host.close, session))

    async def _read(self, session: RouterSession, batches: AsyncIterator[Commands]) -> None:
        async for batch in batches:
            self._intake.submit(self._admit, session, batch)

    def _admit(self, session: RouterSession, batch: Commands) -> None:
        for command in batch.commands:
            if not command.HasField("submit"):
                self._host.call(partial(self._host.obey, session, command))
                continue
            try:
                prepared = self._prepare(command.submit)
            except Exception as error:
                refusal = error_output(command.submit.attempt_id, Error.INVALID, str(error))
                self._host.call(partial(session.refuse, refusal))
            else:
                self._host.call(partial(self._host.attempts.submit, session, prepared))


def start_server(config: Config, host: EngineHost, prepare: Prepare) -> Callable[[], object]:
    """Returns, once the port is open, a way to hang up. The thread ends with the process."""
    started: Future[asyncio.AbstractEventLoop] = Future()
    service = WorkerService(host, prepare)

    async def serve() -> None:
        checks = health.aio.HealthServicer()
        try:
            server = open_server(config, config.worker.port)
            add_WorkerServicer_to_server(service, server)
            health_pb2_grpc.add_HealthServicer_to_server(checks, server)
            await server.start()
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(asyncio.get_running_loop())
        while not host.is_draining:
            await asyncio.sleep(_HEALTH_SECONDS)
        await checks.enter_graceful_shutdown()
        await server.wait_for_termination()

    threading.Thread(target=lambda: uvloop.run(serve()), name="baton-grpc", daemon=True).start()
    return partial(started.result().call_soon_threadsafe, service.hang_up)

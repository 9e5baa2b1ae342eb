"""The router's process, from start to exit."""

import asyncio
import gc
import logging
import signal
import time
from contextlib import AsyncExitStack

from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from cluster_api.access import Access
from cluster_api.channels import open_server
from cluster_api.config import Config
from cluster_api.heap import collect_seldom, short_collections
from cluster_api.proto import router_pb2
from cluster_api.proto.router_pb2_grpc import add_RouterServicer_to_server
from cluster_api.reload import ConfigReloader
from cluster_api.telemetry import serve_metrics
from cluster_api.usage import start_counting
from router.autoscale.scaler import Autoscaler
from router.observe.monitor import Monitor
from router.observe.roster import Roster
from router.request_checks import longest_context
from router.scheduling.dispatcher import Dispatcher
from router.service import RouterService
from router.workers.connections import WorkerConnections
from router.workers.discovery import discover
from router.workers.drain import advance_drains
from router.workers.fleet import Fleet
from router.workers.health import HealthChecker

logger = logging.getLogger(__name__)

SERVICE_NAME = router_pb2.DESCRIPTOR.services_by_name["Router"].full_name
# With hundreds of workers, each of a round's four parts takes milliseconds. A pause after each lets
# all that waited go first, which `sleep(0)` does not: a message takes several turns of the loop.
_PAUSE_SECONDS = 0.025
_STOP_SECONDS = 0.5


async def run_router(reloader: ConfigReloader) -> None:
    config, stopping = reloader.config, asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    collect_seldom()
    fleet = Fleet()
    dispatcher = Dispatcher(config, fleet, call_later=asyncio.get_running_loop().call_later)
    checker = HealthChecker(config.health, fleet, time.monotonic())
    monitor = Monitor(config, fleet, time.monotonic())
    autoscaler = Autoscaler(config, fleet, time.monotonic(), monitor.note_event)
    connections = WorkerConnections(config, fleet)
    access = Access(config.security)
    start_counting(config.security.all_tenants)

    def reload(new: Config) -> None:
        access.set_keys(new.security)
        start_counting(new.security.all_tenants)
        for part in (dispatcher, monitor, autoscaler):
            part.set_admission(new.admission)

    reloader.subscribe(reload)
    server = open_server(config, config.router_port, access, None, lambda: longest_context(fleet))
    checks = health.aio.HealthServicer()
    metrics_url = serve_metrics(config, config.router.metrics_port, access)
    roster = Roster(config, fleet, metrics_url, lambda: monitor.num_running)
    service = RouterService(config, fleet, dispatcher, connections, monitor, autoscaler, roster)
    add_RouterServicer_to_server(service, server)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = (SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    discovery = AsyncExitStack()
    await discovery.enter_async_context(discover(config, connections.set_addresses))
    await connections.settle()
    gc.freeze()  # full collections skip the index and these connections; no request exists yet
    await server.start()
    roll_calls = asyncio.create_task(roster.keep_current())
    logger.info("serving on port %d", config.router_port)

    statuses, was_ready, collections = health_pb2.HealthCheckResponse, None, short_collections()
    while not stopping.is_set():
        advance_drains(fleet)
        service.versions.publish()
        # The empty service name stays SERVING: it says only that this process is alive.
        is_ready = any(worker.hello.role == "decode" for worker in fleet.serving())
        if is_ready != was_ready:
            await checks.set(SERVICE_NAME, statuses.SERVING if is_ready else statuses.NOT_SERVING)
        was_ready = is_ready
        await asyncio.sleep(_PAUSE_SECONDS)
        now = time.monotonic()
        reloader.poll(now)
        checker.tick(now)
        monitor.tick(now, dispatcher.num_queued)
        await asyncio.sleep(_PAUSE_SECONDS)
        intake = monitor.num_arrived, monitor.num_refused, dispatcher.num_queued
        autoscaler.tick(time.monotonic(), *intake)
        await asyncio.sleep(_PAUSE_SECONDS)
        next(collections)
        await asyncio.sleep(_PAUSE_SECONDS)
    roll_calls.cancel()
    # The server first: its requests would take closed connections for the loss of workers.
    await server.stop(grace=_STOP_SECONDS)
    await discovery.aclose()
    await connections.close()
    # gRPC's `stop` returns while its handlers are still ending. The loop's teardown would cancel
    # them, which gRPC can log as a CancelledError.
    if handlers := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(handlers, timeout=_STOP_SECONDS)

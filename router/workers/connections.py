"""One stream to each worker's address, dialled again for as long as the address is wanted."""

import asyncio
import logging
from collections.abc import Iterable
from functools import partial

import grpc

from cluster_api.channels import open_channel
from cluster_api.config import Config
from cluster_api.outbox import Outbox
from cluster_api.proto.worker_pb2 import Command, Commands, Report
from cluster_api.proto.worker_pb2_grpc import WorkerStub
from router.workers.fleet import Fleet, WorkerHandle
from router.workers.turns import TurnLimiter

logger = logging.getLogger(__name__)

_REDIAL_SECONDS = 0.1
_SETTLE_SECONDS = 1.0
_REPORT_SECONDS_PER_TURN = 0.002


class WorkerConnections:
    """Owns one task and one channel for each address, on the router's event loop.

    A worker is in the fleet exactly while its stream is open, and only once, whatever number of
    addresses lead to it. It joins in the same turn of the loop as its first report is applied.
    """

    def __init__(self, config: Config, fleet: Fleet) -> None:
        self._config, self._fleet = config, fleet
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._turns = TurnLimiter(_REPORT_SECONDS_PER_TURN)

    @property
    def addresses(self) -> list[str]:
        return list(self._tasks)

    def set_addresses(self, addresses: Iterable[str]) -> None:
        """What discovery calls. A worker whose address is dropped counts as lost."""
        wanted = dict.fromkeys(addresses)
        for address in self._tasks.keys() - wanted.keys():
            self._tasks.pop(address).cancel()
        for address in wanted:
            if address not in self._tasks:
                self._tasks[address] = asyncio.create_task(self._stay_connected(address))

    async def settle(self) -> None:
        """Give live workers a moment to join, so that a new router does not refuse or misplace."""
        for _ in range(round(_SETTLE_SECONDS / _REDIAL_SECONDS)):
            await asyncio.sleep(_REDIAL_SECONDS)
            if 0 < len(self._tasks) <= len(self._fleet.connected()):
                return

    async def close(self) -> None:
        """End every stream, and wait for its channel to close."""
        tasks = list(self._tasks.values())
        self.set_addresses(())
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _stay_connected(self, address: str) -> None:
        async with open_channel(self._config, address) as channel:
            while True:
                try:
                    await self._run_session(address, channel)
                except grpc.aio.AioRpcError as error:
                    logger.debug("the stream to %s ended: %s", address, error.details())
                except Exception:
                    logger.exception("the stream to %s failed", address)
                await asyncio.sleep(_REDIAL_SECONDS)

    async def _run_session(self, address: str, channel: grpc.aio.Channel) -> None:
        outbox, worker = Outbox[Command](), None
        batches = (Commands(commands=batch) async for batch in outbox.batches(Command.ByteSize))
        call = WorkerStub(channel).Session(batches, wait_for_ready=True)

        def on_report(report: Report) -> None:
            nonlocal worker
            if worker is None:
                if self._fleet.is_connected(report.hello.worker_id):
                    return
                worker = WorkerHandle(address, report.hello, outbox.put)
                self._fleet.join(worker)
            self._fleet.on_report(worker, report)

        try:
            async for report in call:
                if worker is not None or report.HasField("hello"):
                    await self._turns.run(partial(on_report, report))
                    if worker is None:
                        return  # a second address of a worker that has joined
        finally:
            call.cancel()
            outbox.close()
            if worker is not None:
                self._fleet.leave(worker)

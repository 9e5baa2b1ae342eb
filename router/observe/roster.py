"""The cluster's other routers, its gateways and its stores, as this router knows them."""

import asyncio
import time
from collections.abc import Callable, Iterable

import aiohttp
from cachetools import TTLCache
from prometheus_client.parser import text_string_to_metric_families

from cluster_api.channels import join_address
from cluster_api.config import Config
from cluster_api.proto.roster_pb2 import ComponentStatus, RollCall
from cluster_api.proto.worker_pb2 import Command, Report
from router.workers.fleet import Fleet, WorkerHandle

_PERIOD_SECONDS = 2.0
_FORGET_SECONDS = 10.0
_MAX_COMPONENTS = 4096
_NUM_MESSENGERS = 2
_STORE_METRICS = ("master_allocated_", "master_total_capacity_", "segment_")


class Roster:
    """For display only: nothing is decided from it. Called on the router's event loop.

    Routers have no links to each other, and a gateway behind a load balancer knows only one. But
    every router reaches every worker, so a few workers pass each router's roll call to the rest.
    """

    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        metrics_url: str,
        count_running: Callable[[], int],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._fleet, self._count_running = fleet, count_running
        self.metrics_url = metrics_url
        self._address = join_address(config.reachable_host, config.router_port)
        self._master = config.pool.address if config.pool.is_used else None
        self._gateways, self._heard = (
            TTLCache[str, ComponentStatus](_MAX_COMPONENTS, _FORGET_SECONDS, clock) for _ in "gh"
        )
        self._stores: list[ComponentStatus] = []
        fleet.add_inspector(self._on_report)

    @property
    def own(self) -> ComponentStatus:
        return ComponentStatus(
            role="router",
            address=self._address,
            state="ready",
            metrics_url=self.metrics_url,
            running=self._count_running(),
        )

    def components(self) -> list[ComponentStatus]:
        others = {**self._heard, **self._gateways}
        return [self.own, *others.values(), *self._stores]

    def greet(self, gateway: ComponentStatus) -> None:
        self._gateways[gateway.metrics_url] = gateway

    def call_roll(self) -> None:
        command = Command(roll_call=RollCall(components=[self.own, *self._gateways.values()]))
        for worker in sorted(self._fleet.serving(), key=lambda each: each.id)[:_NUM_MESSENGERS]:
            worker.send(command)

    async def keep_current(self) -> None:
        timeout = aiohttp.ClientTimeout(_PERIOD_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout, raise_for_status=True) as http:
            while True:
                self.call_roll()
                if self._master:
                    self._stores = await _ask_master(http, self._master)
                await asyncio.sleep(_PERIOD_SECONDS)

    def _on_report(self, worker: WorkerHandle, report: Report) -> None:
        for roll_call in report.roll_calls:
            self._heard.update((each.metrics_url, each) for each in roll_call.components)
            self._heard.pop(self.metrics_url, None)


async def _ask_master(http: aiohttp.ClientSession, address: str) -> list[ComponentStatus]:
    host, _, port = address.rpartition(":")
    try:
        async with http.get(f"http://{host}:{int(port) + 1}/metrics") as response:
            return read_stores(address, (await response.text()).splitlines())
    except (aiohttp.ClientError, TimeoutError, ValueError):
        return [ComponentStatus(role="master", address=address, state="unreachable")]


def read_stores(address: str, lines: Iterable[str]) -> list[ComponentStatus]:
    """From the metrics of Mooncake's master: itself, and then each member that lends memory."""
    text = "\n".join(line for line in lines if line.startswith(_STORE_METRICS))
    values = {
        (sample.name, sample.labels.get("segment", "")): max(0, int(sample.value))
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    master = ComponentStatus(
        role="master",
        address=address,
        state="ready",
        capacity_bytes=values.get(("master_total_capacity_bytes", ""), 0),
        used_bytes=values.get(("master_allocated_bytes", ""), 0),
        ssd_used_bytes=values.get(("master_allocated_file_size_bytes", ""), 0),
    )
    return [master] + [
        ComponentStatus(
            role="store",
            address=segment,
            state="ready",
            capacity_bytes=size,
            used_bytes=values.get(("segment_allocated_bytes", segment), 0),
        )
        for (name, segment), size in values.items()
        if name == "segment_total_capacity_bytes" and size  # one that has left stays, with 0
    ]

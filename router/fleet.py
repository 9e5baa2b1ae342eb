"""The workers that this router knows, and what it has in flight on them."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

from cluster_api.proto.generation_pb2 import Output
from cluster_api.proto.router_pb2 import WorkerStatus
from cluster_api.proto.snapshot_pb2 import Offer
from cluster_api.proto.worker_pb2 import Command, Hello, Load, PullResult, Report

logger = logging.getLogger(__name__)


class Listener(Protocol):
    """Whoever started an attempt or took a lease."""

    def on_output(self, output: Output) -> None: ...
    def on_offer(self, offer: Offer) -> None: ...
    def on_pull(self, result: PullResult) -> None: ...
    def on_worker_lost(self, worker_id: str) -> None: ...


@dataclass(eq=False)
class Worker:
    address: str
    hello: Hello
    send: Callable[[Command], None]
    load: Load = field(default_factory=Load)
    attempts: dict[str, Listener] = field(default_factory=dict)
    leases: dict[str, Listener] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return self.hello.worker_id

    @cached_property
    def group(self) -> str:
        return repr(sorted(self.hello.traits.items()))


class Watcher(Protocol):
    """Whoever follows every worker. A worker's first report tells of its arrival."""

    def on_report(self, worker: Worker, report: Report) -> None: ...
    def on_leave(self, worker: Worker) -> None: ...


class Fleet:
    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        self.watchers: list[Watcher] = []

    def join(self, worker: Worker) -> None:
        self.workers[worker.id] = worker
        logger.info("%r joined at %s", worker.id, worker.address)
        if mismatch := self._mismatch(worker):
            logger.warning("%r %s", worker.id, mismatch)

    def leave(self, worker: Worker) -> None:
        del self.workers[worker.id]
        for watcher in self.watchers:
            watcher.on_leave(worker)
        logger.warning("%r left", worker.id)
        for listener in dict.fromkeys([*worker.attempts.values(), *worker.leases.values()]):
            listener.on_worker_lost(worker.id)

    def on_report(self, worker: Worker, report: Report) -> None:
        """Watchers come first, so that a client's next turn finds what this one parked."""
        worker.load = report.load
        for watcher in self.watchers:
            watcher.on_report(worker, report)
        for offer in report.offers:
            if listener := worker.leases.get(offer.lease_id):
                listener.on_offer(offer)
        for result in report.pulls:
            if listener := worker.attempts.get(result.attempt_id):
                listener.on_pull(result)
        for output in report.outputs:
            if listener := worker.attempts.get(output.request_id):
                listener.on_output(output)

    def serving(self) -> list[Worker]:
        """The workers that take new work."""
        return list(self.workers.values())

    def statuses(self) -> list[WorkerStatus]:
        return [
            WorkerStatus(
                id=worker.id,
                role=worker.hello.role,
                state="ready",
                pid=worker.hello.pid,
                running=len(worker.attempts),
                address=worker.address,
                detail=self._mismatch(worker),
                block_size=worker.hello.block_size,
                max_tokens=worker.hello.max_tokens,
                traits=worker.hello.traits,
                leased_bytes=worker.load.leased_bytes,
                capacity_bytes=worker.load.capacity_bytes,
                used_bytes=worker.load.used_bytes,
                parked_bytes=worker.load.parked_bytes,
                quarantined_bytes=worker.load.quarantined_bytes,
            )
            for worker in sorted(self.workers.values(), key=lambda worker: worker.id)
        ]

    def _mismatch(self, worker: Worker) -> str:
        for other in self.workers.values():
            if differences := describe_differences(worker.hello.traits, other.hello.traits):
                return f"does not pair with {other.id}: {differences}"
        return ""


def describe_differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    return ", ".join(
        f"{name} is {ours.get(name)!r}, not {theirs.get(name)!r}"
        for name in sorted({*ours, *theirs})
        if ours.get(name) != theirs.get(name)
    )

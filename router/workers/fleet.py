"""The workers that this router knows, and what it has in flight on them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol, runtime_checkable

from cluster_api.proto.generation_pb2 import Output
from cluster_api.proto.router_pb2 import WorkerStatus
from cluster_api.proto.snapshot_pb2 import Offer
from cluster_api.proto.worker_pb2 import Command, Export, Hello, Load, PullResult, Report
from cluster_api.tokens import read_tokens

logger = logging.getLogger(__name__)


class AttemptListener(Protocol):
    """Whoever started an attempt or took a lease."""

    def on_output(self, output: Output) -> None: ...
    def on_token(self, attempt_id: str, token_id: int) -> None: ...
    def on_offer(self, offer: Offer) -> None: ...
    def on_pull(self, result: PullResult) -> None: ...
    def on_worker_draining(self, worker: "WorkerHandle") -> None: ...
    def on_worker_lost(self, worker: "WorkerHandle") -> None: ...


@runtime_checkable
class ReuseListener(Protocol):
    """An attempt's listener that has counted on what the worker holds: rows, or a snapshot."""

    def on_wanted_rows(self, wanted: Export) -> None: ...
    def on_declined(self, attempt_id: str) -> None: ...


@dataclass(eq=False)
class WorkerHandle:
    """The router's record of one connected worker or data-parallel rank."""

    address: str
    hello: Hello
    send: Callable[[Command], None]
    load: Load = field(default_factory=Load)
    attempts: dict[str, AttemptListener] = field(default_factory=dict)
    leases: dict[str, AttemptListener] = field(default_factory=dict)
    is_draining: bool = False
    """It takes no new work, but still offers its snapshots."""
    fault: str = ""
    """Why it is out of rotation, if it is."""
    silent_seconds: float = 0.0
    exclusion: str = ""
    """How its model differs from the gateways', if it does. It then takes no new work."""
    suspects: Sequence[str] = ()
    """The attempts that it blamed, if a step has raised an error."""

    @cached_property
    def id(self) -> str:
        return self.hello.worker_id

    @cached_property
    def weights(self) -> str:
        """The version of the weights that it runs."""
        return self.hello.traits.get("weights", "")

    @cached_property
    def group(self) -> str:
        return repr(sorted(self.hello.traits.items()))


class FleetWatcher(Protocol):
    """Whoever follows every worker. A worker's first report tells of its arrival."""

    def on_report(self, worker: WorkerHandle, report: Report) -> None: ...
    def on_leave(self, worker: WorkerHandle) -> None: ...


class Fleet:
    """Owns the handle of every connected worker, and passes each report to those who need it.

    Called only on the router's event loop. A report goes to the inspectors, then the watchers, then
    the listeners of its attempts and leases. A worker is either in `workers` or unhealthy, and an
    unhealthy one has no attempts or leases: to watchers and listeners it has left, and it joins
    again once it is marked healthy.
    """

    def __init__(self) -> None:
        self.workers: dict[str, WorkerHandle] = {}
        """Those that are trusted, draining ones included."""
        self.watchers: list[FleetWatcher] = []
        self._inspectors: list[Callable[[WorkerHandle, Report], None]] = []
        self.reserved_ids: set[str] = set()
        """The workers that are kept clear for one suspect's trial."""
        self.seconds_since_loss = float("inf")
        """Of any worker. See `advance_time`."""
        self._unhealthy: dict[str, WorkerHandle] = {}
        self._groups: dict[str, dict[str, WorkerHandle]] = {}
        """`workers`, by group. None is empty."""

    def add_watcher(self, watcher: FleetWatcher) -> None:
        self.watchers.append(watcher)

    def add_inspector(self, inspect: Callable[[WorkerHandle, Report], None]) -> None:
        """It sees every report first, an unhealthy worker's too, and may mark the worker."""
        self._inspectors.append(inspect)

    def advance_time(self, seconds: float) -> None:
        self.seconds_since_loss += seconds

    def is_connected(self, worker_id: str) -> bool:
        return worker_id in self.workers or worker_id in self._unhealthy

    def connected(self) -> list[WorkerHandle]:
        return [*self.workers.values(), *self._unhealthy.values()]

    def serving(self) -> list[WorkerHandle]:
        """The workers that take new work."""
        return [w for w in self.workers.values() if not (w.is_draining or w.exclusion)]

    def set_exclusion(self, worker: WorkerHandle, exclusion: str) -> None:
        """Unlike a fault, it distrusts nothing, and no canary ends it."""
        worker.exclusion = exclusion

    def has_successor(self, worker: WorkerHandle) -> bool:
        """Whether another worker could go on with its answers. Tokens cross layouts."""
        return any(other.weights == worker.weights for other in self.serving())

    def join(self, worker: WorkerHandle) -> None:
        self.workers[worker.id] = worker
        self._groups.setdefault(worker.group, {})[worker.id] = worker
        logger.info("%r joined at %s", worker.id, worker.address)
        if mismatch := self._mismatch(worker):
            logger.warning("%r %s", worker.id, mismatch)

    def leave(self, worker: WorkerHandle) -> None:
        if self._unhealthy.pop(worker.id, None):
            return
        del self.workers[worker.id], self._groups[worker.group][worker.id]
        if not self._groups[worker.group]:
            del self._groups[worker.group]
        self.seconds_since_loss = 0.0
        for watcher in self.watchers:
            watcher.on_leave(worker)
        level = logging.INFO if worker.is_draining else logging.WARNING
        logger.log(level, "%r left%s", worker.id, worker.fault and f" rotation: {worker.fault}")
        for listener in dict.fromkeys([*worker.attempts.values(), *worker.leases.values()]):
            listener.on_worker_lost(worker)

    def mark_unhealthy(self, worker: WorkerHandle, fault: str) -> None:
        """Take it out of rotation, move its requests, and distrust what it has computed."""
        worker.fault = fault
        if worker.id in self._unhealthy:
            return
        # First, so that a request which moves cannot load what this worker wrote to the pool.
        for other in self.connected():
            if other.group == worker.group:
                other.send(Command(distrust=worker.id))
        self.leave(worker)
        # Again, behind the aborts: each parks a state, which would then go to the pool.
        worker.send(Command(distrust=worker.id))
        self._unhealthy[worker.id] = worker

    def mark_healthy(self, worker: WorkerHandle) -> None:
        """It joins with its next hello, holding nothing from before."""
        worker.fault = ""
        worker.send(Command(distrust=worker.id))
        worker.send(Command(resync=True))

    condemn, pardon = mark_unhealthy, mark_healthy  # their names in version 0.1

    def on_report(self, worker: WorkerHandle, report: Report) -> None:
        """Watchers come first, so that a client's next turn finds what this one parked."""
        for inspect in self._inspectors:
            inspect(worker, report)
        if report.is_busy:
            worker.suspects = list(report.suspects) or worker.suspects
            return
        worker.load = report.load
        worker.is_draining |= report.is_draining
        if report.HasField("hello"):
            worker.hello = report.hello
            if not worker.fault and worker.id in self._unhealthy:
                self.join(self._unhealthy.pop(worker.id))
        if worker.id in self._unhealthy:
            return
        for watcher in self.watchers:
            watcher.on_report(worker, report)
        for offer in report.offers:
            if listener := worker.leases.get(offer.lease_id):
                listener.on_offer(offer)
        if not worker.attempts:
            return
        for wanted in report.wanted_rows:
            if isinstance(asker := worker.attempts.get(wanted.lease_id), ReuseListener):
                asker.on_wanted_rows(wanted)
        for attempt_id in report.declined:
            if isinstance(asker := worker.attempts.get(attempt_id), ReuseListener):
                asker.on_declined(attempt_id)
        for result in report.pulls:
            if listener := worker.attempts.get(result.attempt_id):
                listener.on_pull(result)
        for attempt_id, token_id in read_tokens(report.tokens):
            if listener := worker.attempts.get(attempt_id):
                listener.on_token(attempt_id, token_id)
        for output in report.outputs:
            if listener := worker.attempts.get(output.request_id):
                listener.on_output(output)

    def statuses(self) -> list[WorkerStatus]:
        return [self.status_of(each) for each in sorted(self.connected(), key=lambda w: w.id)]

    def status_of(self, worker: WorkerHandle) -> WorkerStatus:
        return WorkerStatus(
            id=worker.id,
            role=worker.hello.role,
            state=self.state_of(worker),
            pid=worker.hello.pid,
            running=len(worker.attempts),
            address=worker.address,
            detail=worker.fault or worker.exclusion or self._mismatch(worker),
            block_size=worker.hello.block_size,
            max_tokens=worker.hello.max_tokens,
            traits=worker.hello.traits,
            leased_bytes=worker.load.leased_bytes,
            capacity_bytes=worker.load.capacity_bytes,
            used_bytes=worker.load.used_bytes,
            parked_bytes=worker.load.parked_bytes,
            quarantined_bytes=worker.load.quarantined_bytes,
            host_capacity_bytes=worker.load.host_capacity_bytes,
            host_used_bytes=worker.load.host_used_bytes,
        )

    def state_of(self, worker: WorkerHandle) -> str:
        if worker.id in self._unhealthy or worker.exclusion:
            return "unhealthy"
        return "draining" if worker.is_draining else "ready"

    def _mismatch(self, worker: WorkerHandle) -> str:
        for group, members in self._groups.items():
            if group != worker.group:
                other = next(iter(members.values()))
                differences = describe_differences(worker.hello.traits, other.hello.traits)
                return f"does not pair with {other.id}: {differences}"
        return ""


def describe_differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    return ", ".join(
        f"{name} is {ours.get(name)!r}, not {theirs.get(name)!r}"
        for name in sorted({*ours, *theirs})
        if ours.get(name) != theirs.get(name)
    )

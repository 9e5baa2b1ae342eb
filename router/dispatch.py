"""From a request to its plan: the index, admission and placement, behind one object."""

from collections.abc import Callable
from dataclasses import dataclass

from cluster_api.config import Config
from cluster_api.keys import PrefixKeys
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Report
from router.fleet import Fleet, Worker
from router.index import POOL_PREFIX, SnapshotIndex
from router.placement import Plan, WorkerView, place


@dataclass(eq=False)
class Ticket:
    """A request's place in line. Each `submit` ends in one callback, or in `finish`."""

    request: pb.GenerateRequest
    """Its `output_token_ids` grow as the answer does. A plan may add to its `checkpoints`."""
    on_plan: Callable[[Plan], None]
    on_refusal: Callable[[pb.Error], None]


class Dispatcher:
    def __init__(self, config: Config, fleet: Fleet) -> None:
        self._fleet, self._index = fleet, SnapshotIndex()
        fleet.watchers.append(self)

    def submit(self, ticket: Ticket) -> None:
        """Call again with the same ticket when a request must move."""
        request, keys = ticket.request, PrefixKeys.of_request(ticket.request)
        is_scored = request.sampling.HasField("prompt_logprobs") and not request.output_token_ids
        resumable = {} if is_scored else self._index.lookup(keys)
        views = [
            WorkerView(worker.id, worker.hello.role, worker.group, len(worker.attempts))
            for worker in self._fleet.serving()
        ]
        plan = place(views, resumable, len(keys), pb.ROUTE_LOCAL if is_scored else request.route)
        if plan is None:
            ticket.on_refusal(
                pb.Error(code=pb.Error.UNAVAILABLE, message="no decode worker is ready")
            )
        else:
            ticket.on_plan(plan)

    def on_prefilled(self, ticket: Ticket) -> None:
        """Its remote prefill has ended."""

    def on_output(self, ticket: Ticket, output: pb.Output) -> None:
        """Its decode worker has answered."""

    def finish(self, ticket: Ticket) -> None:
        """It has ended, at whatever stage."""

    def on_report(self, worker: Worker, report: Report) -> None:
        if report.HasField("hello"):
            self._index.forget(worker.id)
        self._index.update(worker.id, report.evicted, report.stored)
        self._index.update(POOL_PREFIX + worker.group, report.unpooled, report.pooled)

    def on_leave(self, worker: Worker) -> None:
        self._index.forget(worker.id)

"""The router's one source of what operators see. It also keeps the autoscaler's clock."""

import asyncio
import logging
import time
from collections import Counter, deque

from cluster_api.config import Config
from cluster_api.proto.activity_pb2 import Activity, FleetEvent
from cluster_api.proto.generation_pb2 import GenerateRequest
from cluster_api.proto.worker_pb2 import Report
from router.autoscale.demand import Targets
from router.autoscale.scaler import Autoscaler
from router.fleet import Fleet, Worker
from router.observe import metrics
from router.observe.history import History
from router.observe.meter import RequestMeter

logger = logging.getLogger(__name__)

_TICK_SECONDS = 1.0
_NUM_REQUESTS = 100
_NUM_EVENTS = 20


class Monitor:
    def __init__(self, config: Config, fleet: Fleet) -> None:
        targets = Targets(2.0, 0.05)
        metrics.TARGETS.labels("first_token").set(targets.first_token_seconds)
        metrics.TARGETS.labels("inter_token").set(targets.inter_token_seconds)
        self._fleet, self._history = fleet, History()
        self._scaler = Autoscaler(config, targets, fleet, time.monotonic())
        self._meters: deque[RequestMeter] = deque(maxlen=_NUM_REQUESTS)
        self._events: deque[FleetEvent] = deque(maxlen=_NUM_EVENTS)
        self._roles: dict[str, str] = {}
        self._known_states = {(size.role, "ready") for size in self._scaler.sizes}
        self._history.mark(time.time())
        fleet.watchers.append(self)

    def meter(self, request: GenerateRequest) -> RequestMeter:
        self._meters.appendleft(RequestMeter(request, self._history.totals))
        return self._meters[0]

    def activity(self) -> Activity:
        for meter in self._meters:
            meter.record.output_tokens = meter.num_output_tokens
        return Activity(
            taken_at=time.time(),
            pools=self._scaler.sizes,
            intervals=self._history.intervals(),
            last_minute=self._history.last(round(60 / _TICK_SECONDS)),
            requests=[meter.record for meter in self._meters],
            events=self._events,
        )

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                self.tick(time.monotonic())
            except Exception:
                logger.exception("could not update the pools' sizes")

    def tick(self, now: float) -> None:
        added = self._history.mark(time.time())
        metrics.OUTPUT_TOKENS.inc(added["output_tokens"])
        states = Counter((status.role, status.state) for status in self._fleet.statuses())
        self._known_states.update(states)
        for labels in self._known_states:
            metrics.WORKERS.labels(*labels).set(states[labels])
        before = [size.wanted for size in self._scaler.sizes]
        self._scaler.update(now, added["arrived"], added["refused"])
        for num_before, size in zip(before, self._scaler.sizes, strict=True):
            if size.wanted != num_before:
                self._note(f"the {size.role} pool wants {size.wanted}, not {num_before}")

    def on_report(self, worker: Worker, report: Report) -> None:
        if report.HasField("hello"):
            before, role = self._roles.get(worker.id), report.hello.role
            self._roles[worker.id] = role
            if before is None:
                self._note(f"{worker.id} joined the {role} pool")
            elif before != role:
                metrics.ROLE_CHANGES.labels(role).inc()
                self._note(f"{worker.id} changed from {before} to {role}")

    def on_leave(self, worker: Worker) -> None:
        self._roles.pop(worker.id, None)
        metrics.DEPARTURES.inc()
        self._note(f"{worker.id} left")

    def _note(self, text: str) -> None:
        self._events.appendleft(FleetEvent(happened_at=time.time(), text=text))

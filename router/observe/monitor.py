"""The router's one source of what operators see."""

import time
from collections import Counter, deque
from collections.abc import Iterable

from cluster_api.config import Config
from cluster_api.config.admission import AdmissionConfig
from cluster_api.proto.activity_pb2 import Activity, FleetEvent, PoolSize
from cluster_api.proto.generation_pb2 import GenerateRequest
from cluster_api.proto.worker_pb2 import Report
from router.observe import metrics
from router.observe.history import TrafficHistory
from router.observe.meter import RequestMeter
from router.workers.fleet import Fleet, WorkerHandle

_TICK_SECONDS = 1.0
_NUM_REQUESTS = 100
_NUM_EVENTS = 20
_TARGETS = {"first_token_seconds", "inter_token_seconds"}
_ROLES = ("prefill", "decode")
_STATES = ("ready", "draining", "unhealthy")


class Monitor:
    """Owns the traffic history, the latest requests' meters and the fleet's events.

    Called only on the router's event loop. It sends no command and changes no placement, and all
    that it keeps is bounded.
    """

    def __init__(self, config: Config, fleet: Fleet, now: float) -> None:
        self.set_admission(config.admission)
        self._model, self._fleet, self._history = config.model_name, fleet, TrafficHistory()
        self._ticked_at = now
        self._meters: deque[RequestMeter] = deque(maxlen=_NUM_REQUESTS)
        self._events: deque[FleetEvent] = deque(maxlen=_NUM_EVENTS)
        self._roles: dict[str, str] = {}
        self._known_states = {(role, state) for role in _ROLES for state in _STATES}
        self._history.mark(time.time())
        fleet.add_watcher(self)

    @property
    def num_arrived(self) -> int:
        """Requests since the start."""
        return self._history.totals["arrived"]

    @property
    def num_running(self) -> int:
        return self._history.totals["arrived"] - self._history.totals["ended"]

    @property
    def num_refused(self) -> int:
        """Of those that arrived, the ones that ended as refused for load."""
        return self._history.totals["refused"]

    def set_admission(self, config: AdmissionConfig) -> None:
        metrics.TARGETS.clear()
        for name, seconds in config.model_dump(include=_TARGETS, exclude_none=True).items():
            metrics.TARGETS.labels(name.removesuffix("_seconds")).set(seconds)

    def meter(self, request: GenerateRequest) -> RequestMeter:
        self._meters.appendleft(RequestMeter(request, self._history.totals))
        return self._meters[0]

    def activity(self, pools: Iterable[PoolSize] = ()) -> Activity:
        for meter in self._meters:
            meter.record.output_tokens = meter.num_output_tokens
        return Activity(
            model=self._model,
            taken_at=time.time(),
            pools=pools,
            intervals=self._history.intervals(),
            last_minute=self._history.last(60),
            requests=[meter.record for meter in self._meters],
            events=self._events,
        )

    def tick(self, now: float, num_queued: int) -> None:
        """Call often. It acts once a second."""
        if now < self._ticked_at + _TICK_SECONDS:
            return
        self._ticked_at = now
        metrics.QUEUED.set(num_queued)
        added = self._history.mark(time.time())
        metrics.OUTPUT_TOKENS.inc(added["output_tokens"])
        states = Counter((w.hello.role, self._fleet.state_of(w)) for w in self._fleet.connected())
        self._known_states.update(states)
        for labels in self._known_states:
            metrics.WORKERS.labels(*labels).set(states[labels])

    def on_report(self, worker: WorkerHandle, report: Report) -> None:
        if report.HasField("hello"):
            before, role = self._roles.get(worker.id), report.hello.role
            self._roles[worker.id] = role
            if before is None:
                self.note_event(f"{worker.id} joined the {role} pool")
            elif before != role:
                metrics.ROLE_CHANGES.labels(role).inc()
                self.note_event(f"{worker.id} changed from {before} to {role}")

    def on_leave(self, worker: WorkerHandle) -> None:
        self._roles.pop(worker.id, None)
        cause = "unhealthy" if worker.fault else "drained" if worker.is_draining else "lost"
        metrics.DEPARTURES.labels(cause).inc()
        self.note_event(f"{worker.id} left: {worker.fault or cause}")

    def note_event(self, text: str) -> None:
        self._events.appendleft(FleetEvent(happened_at=time.time(), text=text))

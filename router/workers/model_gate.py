"""Which workers run the model that the gateways speak for."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from cluster_api.model_identity import describe_mismatch
from cluster_api.proto.generation_pb2 import GenerateRequest
from cluster_api.proto.worker_pb2 import Report
from router.workers.fleet import Fleet, WorkerHandle

logger = logging.getLogger(__name__)


@dataclass
class GatewayModel:
    """One model identity, and the gateways that have announced it."""

    identity: dict[str, str]
    num_gateways: int = 0
    foreign_ids: set[str] = field(default_factory=set)
    """The workers that are in rotation for other gateways only. It changes in place."""


class ModelGate:
    """Owns each worker's `exclusion`. Called only on the router's event loop.

    A worker is in rotation if it matches some connected gateway, and takes requests only from those
    that it matches: so old and new can serve side by side during an upgrade. While no gateway is
    connected, the last one's model holds. Before the first, every worker serves.
    """

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._models: list[GatewayModel] = []
        fleet.add_inspector(self._inspect)

    @contextmanager
    def connect(self, identity: Mapping[str, str]) -> Iterator[GatewayModel]:
        """For as long as one gateway's stream is open."""
        model = next((each for each in self._models if each.identity == identity), None)
        if model is None:
            model = GatewayModel(dict(identity))
            self._set_models([*(each for each in self._models if each.num_gateways), model])
        model.num_gateways += 1
        try:
            yield model
        finally:
            model.num_gateways -= 1
            if not model.num_gateways and len(self._models) > 1:
                self._set_models([each for each in self._models if each is not model])

    def explain_absence(self, model: GatewayModel, request: GenerateRequest) -> str:
        """Why no worker can take it, if their models are the reason. A begun answer waits."""
        if request.output_token_ids:
            return ""
        reason = ""
        for worker in self._fleet.workers.values():
            if not (mismatch := describe_mismatch(worker.hello.model_identity, model.identity)):
                return ""
            reason = f"no worker runs this gateway's model. Of {worker.id}, {mismatch}"
        return reason

    def _set_models(self, models: list[GatewayModel]) -> None:
        self._models = models
        for model in models:
            model.foreign_ids.clear()
        for worker in self._fleet.connected():
            self._judge(worker)

    def _inspect(self, worker: WorkerHandle, report: Report) -> None:
        if report.HasField("hello"):
            self._judge(worker)

    def _judge(self, worker: WorkerHandle) -> None:
        identity = worker.hello.model_identity
        mismatches = [describe_mismatch(identity, model.identity) for model in self._models]
        exclusion = mismatches[-1] if mismatches and all(mismatches) else ""
        if exclusion and exclusion != worker.exclusion:
            logger.warning("%r is out of rotation: %s", worker.id, exclusion)
        self._fleet.set_exclusion(worker, exclusion)
        for model, mismatch in zip(self._models, mismatches, strict=True):
            if mismatch and not exclusion:
                model.foreign_ids.add(worker.id)

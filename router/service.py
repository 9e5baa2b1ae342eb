"""The public gRPC service."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack
from typing import Any

import grpc

from cluster_api.config import Config
from cluster_api.errors import error_output
from cluster_api.keys import pack_tokens
from cluster_api.outbox import Outbox
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto import router_pb2
from cluster_api.proto.activity_pb2 import Activity, GetActivityRequest
from cluster_api.proto.roster_pb2 import ComponentStatus
from cluster_api.tokens import Token, as_output, pack_outputs
from router.admin import AdminCalls
from router.autoscale.scaler import Autoscaler
from router.observe.monitor import Monitor
from router.observe.roster import Roster
from router.request.lifecycle import RequestLifecycle
from router.request_checks import check_request
from router.rollout.keeper import RolloutKeeper
from router.scheduling.dispatcher import Dispatcher
from router.workers.connections import WorkerConnections
from router.workers.fleet import Fleet
from router.workers.listing import answer_probe, list_workers
from router.workers.model_gate import GatewayModel, ModelGate

_STATUS_CODES = {
    pb.Error.INTERNAL: grpc.StatusCode.INTERNAL,
    pb.Error.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    pb.Error.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    pb.Error.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    pb.Error.DEADLINE: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_GATEWAY_FIELDS = {"engine_request", "media"}  # and `tenant`, which the guard checks and sets
# A status is a header. A client that gets over 8 KB of those reports RESOURCE_EXHAUSTED instead.
_MAX_STATUS_CHARS = 500

Lifecycles = dict[str, RequestLifecycle]


class RouterService(AdminCalls):
    """Turns gRPC calls into request lifecycles, on the router's event loop.

    Each `Relay` stream owns its lifecycles, and `Generate` calls share one table, by request id. A
    lifecycle leaves its table with its last output, and is cancelled when its call ends.
    """

    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        dispatcher: Dispatcher,
        connections: WorkerConnections,
        monitor: Monitor,
        autoscaler: Autoscaler,
        roster: Roster,
    ) -> None:
        super().__init__(fleet, RolloutKeeper(fleet, dispatcher.cluster.rollout))
        self._connections, self._autoscaler, self._roster = connections, autoscaler, roster
        self._config, self._dispatcher, self._monitor = config, dispatcher, monitor
        self._public: Lifecycles = {}
        self._gate = ModelGate(fleet)
        self._gateways: set[object] = set()
        """The `Relay` streams that bring new requests."""

    async def Generate(self, request: pb.GenerateRequest, context: Any) -> AsyncIterator[pb.Output]:
        if refused := _GATEWAY_FIELDS & {field.name for field, _ in request.ListFields()}:
            message = f"{', '.join(sorted(refused))}: only a gateway may set this"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, message)
        request.request_id = request.request_id or secrets.token_hex(8)
        outbox = Outbox[pb.Output | Token]()
        lifecycle = self._begin(request, self._public, outbox.put)
        try:
            async for outputs in outbox.batches():
                for output in map(as_output, outputs):
                    if output.finish == pb.FINISH_ERROR:
                        message = output.error.message[:_MAX_STATUS_CHARS]
                        await context.abort(_STATUS_CODES[output.error.code], message)
                    yield output
                    if output.finish:
                        return
        finally:
            if lifecycle:
                lifecycle.cancel()

    async def Cancel(
        self, request: router_pb2.CancelRequest, context: Any
    ) -> router_pb2.CancelResponse:
        if lifecycle := self._public.get(request.request_id):
            lifecycle.cancel()
        return router_pb2.CancelResponse(cancelled=lifecycle is not None)

    async def GetCluster(
        self, request: router_pb2.GetClusterRequest, context: Any
    ) -> router_pb2.Cluster:
        if request.is_probe:
            return answer_probe(self._fleet, len(self._gateways))
        addresses, costs_of = self._connections.addresses, self._dispatcher.cluster.costs
        cluster = await list_workers(self._fleet, addresses, costs_of)
        urls = [worker.hello.metrics_url for worker in self._fleet.connected()]
        cluster.metrics_urls.extend([self._roster.metrics_url, *urls])
        cluster.components.extend(self._roster.components())
        return cluster

    async def Greet(self, request: ComponentStatus, context: Any) -> ComponentStatus:
        self._roster.greet(request)
        return self._roster.own

    async def GetActivity(self, request: GetActivityRequest, context: Any) -> Activity:
        return self._monitor.activity(self._autoscaler.sizes)

    async def Relay(
        self, request_iterator: AsyncIterator[router_pb2.RelayRequests], context: Any
    ) -> AsyncIterator[router_pb2.RelayOutputs]:
        outbox = Outbox[pb.Output | Token]()
        lifecycles: Lifecycles = {}
        connection = ExitStack()
        self._gateways.add(connection)
        connection.callback(self._gateways.discard, connection)

        async def read() -> None:
            model = None
            async for batch in request_iterator:
                if batch.model_identity:
                    model = connection.enter_context(self._gate.connect(batch.model_identity))
                if batch.is_leaving:
                    self._gateways.discard(connection)
                for request in batch.requests:
                    self._begin(request, lifecycles, outbox.put, model)
                for request_id in batch.cancels:
                    if lifecycle := lifecycles.get(request_id):
                        lifecycle.cancel()

        reader = asyncio.create_task(read())
        reader.add_done_callback(lambda _: outbox.close())
        try:
            yield router_pb2.RelayOutputs()  # tells the gateway that the stream is up
            async for outputs in outbox.batches():
                yield pack_outputs(outputs)
        finally:
            reader.cancel()
            connection.close()
            for lifecycle in list(lifecycles.values()):
                lifecycle.cancel()

    def _begin(
        self,
        request: pb.GenerateRequest,
        lifecycles: Lifecycles,
        send: Callable[[pb.Output | Token], None],
        model: GatewayModel | None = None,
    ) -> RequestLifecycle | None:
        try:
            check_request(request, self._fleet)
            if request.request_id in lifecycles:
                raise ValueError("request_id is in use")
        except ValueError as problem:
            send(error_output(request.request_id, pb.Error.INVALID, str(problem)))
            return None
        _normalise(request)
        if model and (absence := self._gate.explain_absence(model, request)):
            send(error_output(request.request_id, pb.Error.UNAVAILABLE, absence))
            return None
        meter = self._monitor.meter(request)

        def emit(output: pb.Output | Token) -> None:
            meter.observe(output)
            if not isinstance(output, tuple) and output.finish:
                version = lifecycles.pop(request.request_id).version
                if version is not None:
                    self.versions.observe(version, meter.record, meter.num_output_tokens)
            send(output)

        parts = request, self._fleet, self._dispatcher, emit, meter, self._config.health
        lifecycle = RequestLifecycle(*parts, foreign_ids=model.foreign_ids if model else set())
        lifecycles[request.request_id] = lifecycle
        lifecycle.start()
        return lifecycle


def _normalise(request: pb.GenerateRequest) -> None:
    """Pack the prompt and fix the seed."""
    if request.token_ids:
        request.packed_token_ids = pack_tokens(request.token_ids)
        request.ClearField("token_ids")
    if not request.sampling.HasField("seed"):
        # With a seed, any worker continues the answer as the first one would have.
        request.sampling.seed = secrets.randbits(62)

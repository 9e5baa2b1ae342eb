"""The gateway's stream to a router. When it breaks, requests go on through the next."""

import asyncio
import logging
import random
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import cycle

import grpc

from cluster_api.channels import join_address, open_channel
from cluster_api.config import Config
from cluster_api.errors import error_output
from cluster_api.outbox import Outbox
from cluster_api.proto import router_pb2
from cluster_api.proto.generation_pb2 import Error, GenerateRequest, Output
from cluster_api.proto.router_pb2_grpc import RouterStub
from cluster_api.tokens import Token, read_tokens
from gateway.greeter import RouterGreeter

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
# A frozen router accepts a connection and then says nothing.
_GREETING_SECONDS = 3.0
# Without a token in between. The request may be what kills them.
_MAX_LOST_ROUTERS = 3

# A request, the id of one to cancel, or the model's identity.
_Item = GenerateRequest | str | dict[str, str]


@dataclass
class _RelayedRequest:
    request: GenerateRequest
    """Its `output_token_ids` are those delivered so far."""
    deadline: float | None
    waiting_since: float = field(default_factory=time.monotonic)
    num_lost_routers: int = 0


class Relay:
    """Owns the channels to the routers, and each open request with the tokens it has so far.

    Only the event loop calls it. One router is in use at a time, and every open request has been
    sent to it or waits for the next. Each token is delivered once, whichever router made it.
    """

    def __init__(self, config: Config, deliver: Callable[[Sequence[Output | Token]], None]) -> None:
        """`deliver` gets each request's outputs until one has a finish, or it is cancelled."""
        addresses = config.gateway.routers or [join_address(config.host, config.router_port)]
        self._stubs = [RouterStub(open_channel(config, address)) for address in addresses]
        self.greeter = RouterGreeter(config, dict(zip(addresses, self._stubs, strict=True)))
        random.shuffle(self._stubs)  # so that gateways spread over the routers
        self.stub = self._stubs[0]
        """Of the router in use."""
        self._deliver, self._failover_seconds = deliver, config.health.failover_seconds
        self._outbox: Outbox[_Item] | None = None
        self._model_identity: dict[str, str] = {}
        self._open: dict[str, _RelayedRequest] = {}
        self._lost_at = time.monotonic()
        self._why_ended = ""
        self._task = asyncio.create_task(self._keep())

    def announce(self, model_identity: dict[str, str]) -> None:
        """Call once, before any request. Routers then keep other models' workers away from it."""
        self._model_identity = model_identity
        if self._outbox is not None:
            self._outbox.put(model_identity)

    def submit(self, request: GenerateRequest) -> None:
        if self._why_ended:
            self._deliver([error_output(request.request_id, Error.UNAVAILABLE, self._why_ended)])
            return
        now = time.monotonic()
        if self._outbox is None and now - self._lost_at > self._failover_seconds:
            self._deliver([_unavailable(request.request_id)])
            return
        if not request.sampling.HasField("seed"):
            # A seed that a router chose would die with it.
            request.sampling.seed = secrets.randbits(62)
        deadline = now + request.timeout_seconds if request.timeout_seconds else None
        self._open[request.request_id] = _RelayedRequest(request, deadline)
        if self._outbox is not None:
            self._outbox.put(request)

    def cancel(self, request_id: str) -> None:
        if self._open.pop(request_id, None) and self._outbox is not None:
            self._outbox.put(request_id)

    def end_requests(self, why: str) -> None:
        """Every open request, and every later one, ends with this error."""
        self._why_ended, request_ids = why, list(self._open)
        for request_id in request_ids:
            self.cancel(request_id)
        self._deliver([error_output(each, Error.UNAVAILABLE, why) for each in request_ids])

    async def get_cluster(self) -> router_pb2.Cluster:
        """Raises grpc.aio.AioRpcError if no router answers."""
        return await self.stub.GetCluster(router_pb2.GetClusterRequest(), timeout=2)

    def close(self) -> None:
        self._task.cancel()
        self.greeter.close()

    async def _keep(self) -> None:
        for stub in cycle(self._stubs):
            self.stub = stub
            try:
                await self._converse()
            except (grpc.aio.AioRpcError, TimeoutError) as error:
                logger.debug("the stream to the router ended: %r", error)
            except Exception:
                logger.exception("the stream to the router failed")
            if self._outbox is not None:
                self._outbox, self._lost_at = None, time.monotonic()
                logger.warning("the router was lost with %d requests open", len(self._open))
                for entry in self._open.values():
                    entry.waiting_since = self._lost_at
                    entry.num_lost_routers += 1
            self._give_up()
            await asyncio.sleep(_TICK_SECONDS)

    async def _converse(self) -> None:
        outbox = Outbox[_Item]()
        call = self.stub.Relay(_pack(batch) async for batch in outbox.batches(_size_of))
        try:
            batches = aiter(call)
            if await asyncio.wait_for(anext(batches, None), _GREETING_SECONDS) is None:
                return
            self._outbox = outbox
            if self._model_identity:
                outbox.put(self._model_identity)
            for entry in self._open.values():
                if entry.deadline is not None:
                    entry.request.timeout_seconds = max(entry.deadline - time.monotonic(), 1e-3)
                outbox.put(entry.request)
            async for batch in batches:
                tokens = filter(self._note_token, read_tokens(batch.tokens))
                self._deliver([*tokens, *filter(self._note, batch.outputs)])
        finally:
            call.cancel()
            outbox.close()

    def _note_token(self, token: Token) -> bool:
        """Whether anyone still wants it."""
        if entry := self._open.get(token[0]):
            entry.request.output_token_ids.append(token[1])
        return entry is not None

    def _note(self, output: Output) -> bool:
        entry = self._open.get(output.request_id)
        if entry is None:
            return False
        if output.token_ids:
            if entry.request.output_token_ids:
                # Another router counts from its own first token.
                output.ClearField("reuse")
                output.ClearField("timing")
            entry.request.output_token_ids.extend(output.token_ids)
            entry.num_lost_routers = 0
        if output.finish:
            del self._open[output.request_id]
        return True

    def _give_up(self) -> None:
        now, ended = time.monotonic(), []
        for request_id, entry in self._open.items():
            if entry.deadline is not None and now >= entry.deadline:
                ended.append(error_output(request_id, Error.DEADLINE, "the deadline has passed"))
            elif entry.num_lost_routers >= _MAX_LOST_ROUTERS:
                message = f"{_MAX_LOST_ROUTERS} routers failed while running this request"
                ended.append(error_output(request_id, Error.INTERNAL, message))
            elif now - entry.waiting_since > self._failover_seconds:
                ended.append(_unavailable(request_id))
        for output in ended:
            del self._open[output.request_id]
        if ended:
            self._deliver(ended)


def _unavailable(request_id: str) -> Output:
    return error_output(request_id, Error.UNAVAILABLE, "no router answers")


def _size_of(item: _Item) -> int:
    return item.ByteSize() if isinstance(item, GenerateRequest) else len(item)


def _pack(items: list[_Item]) -> router_pb2.RelayRequests:
    return router_pb2.RelayRequests(
        requests=[item for item in items if isinstance(item, GenerateRequest)],
        cancels=[item for item in items if isinstance(item, str)],
        model_identity=next((item for item in items if isinstance(item, dict)), None),
    )

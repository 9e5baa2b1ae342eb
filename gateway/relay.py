"""The gateway's stream to a router. When it breaks, requests go on through the next."""

import asyncio
import logging
import random
import secrets
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import cycle
from typing import TYPE_CHECKING

import grpc

from cluster_api.channels import join_address, open_channel
from cluster_api.config import Config
from cluster_api.errors import UserError, error_output
from cluster_api.proto import router_pb2
from cluster_api.proto.generation_pb2 import Error, GenerateRequest, Output
from cluster_api.proto.router_pb2_grpc import RouterStub
from cluster_api.tokens import Token, read_tokens
from gateway.greeter import RouterGreeter
from gateway.router_link import RouterLink

if TYPE_CHECKING:
    from cluster_api.proto.router_pb2_grpc import RouterAsyncStub

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
# How often, on average, a gateway looks for a router that has fewer gateways than its own.
_BALANCE_SECONDS = 2.0
_CLOSE_SECONDS = 5.0  # for other calls on a link's channel
# Without a token in between. The request may be what kills them.
_MAX_LOST_ROUTERS = 3


@dataclass
class _RelayedRequest:
    request: GenerateRequest
    """Its `output_token_ids` are those delivered so far."""
    deadline: float | None
    link: RouterLink | None
    waiting_since: float = field(default_factory=time.monotonic)
    num_lost_routers: int = 0


class Relay:
    """Owns the channels to the routers, and each open request with the tokens it has so far.

    Only the event loop calls it. New requests go to one router at a time, and stay there when the
    gateway moves on to a quieter one. Every open request is on one link, or waits for the next.
    Each token is delivered once, whichever router made it.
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
        self._config = config
        self._link: RouterLink | None = None
        self._is_unlinked = asyncio.Event()
        self._is_unlinked.set()
        self._model_identity: dict[str, str] = {}
        self._open: dict[str, _RelayedRequest] = {}
        self._lost_at = time.monotonic()
        self._why_ended = ""
        self._tasks: set[asyncio.Task[None]] = set()
        self._run(self._keep_linked())
        self._run(self._keep_balanced(addresses))

    def announce(self, model_identity: dict[str, str]) -> None:
        """Call once, before any request. Routers then keep other models' workers away from it."""
        self._model_identity = model_identity
        if self._link:
            self._link.announce(model_identity)

    def submit(self, request: GenerateRequest) -> None:
        if self._why_ended:
            self._deliver([error_output(request.request_id, Error.UNAVAILABLE, self._why_ended)])
            return
        now = time.monotonic()
        if self._link is None and now - self._lost_at > self._failover_seconds:
            self._deliver([_unavailable(request.request_id)])
            return
        if not request.sampling.HasField("seed"):
            # A seed that a router chose would die with it.
            request.sampling.seed = secrets.randbits(62)
        deadline = now + request.timeout_seconds if request.timeout_seconds else None
        self._open[request.request_id] = _RelayedRequest(request, deadline, self._link)
        if self._link:
            self._link.submit(request)

    def cancel(self, request_id: str) -> None:
        if (entry := self._open.pop(request_id, None)) and entry.link:
            entry.link.cancel(request_id)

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
        for task in self._tasks:
            task.cancel()
        self.greeter.close()

    def _run(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _keep_linked(self) -> None:
        for stub in cycle(self._stubs):
            if self._link is None:
                self.stub = stub
                await self._use(stub)
            await self._is_unlinked.wait()
            self._give_up()
            await asyncio.sleep(_TICK_SECONDS)

    async def _keep_balanced(self, addresses: Sequence[str]) -> None:
        """At random times, or gateways would all move at once."""
        for address in cycle(random.sample(addresses, len(addresses))):
            await asyncio.sleep(random.uniform(0, 2 * _BALANCE_SECONDS))
            with suppress(grpc.aio.AioRpcError, UserError):
                await self._move_if_quieter(address)

    async def _move_if_quieter(self, address: str) -> None:
        if self._link is None or (ours := await _probe(self.stub)).num_gateways < 2:
            return
        # A new connection: behind a load balancer, it may lead to another router.
        channel = open_channel(self._config, address)
        async with AsyncExitStack() as stack:
            stack.push_async_callback(channel.close)
            theirs = await _probe(stub := RouterStub(channel))
            is_quieter = theirs.num_gateways + 1 < ours.num_gateways
            sees_as_much = theirs.num_workers >= ours.num_workers
            if is_quieter and sees_as_much and await self._use(stub, channel):
                stack.pop_all()
                logger.info("moved to a router that has fewer gateways, at %s", address)

    async def _use(self, stub: "RouterAsyncStub", own: grpc.aio.Channel | None = None) -> bool:
        """If it answers, new requests go there from now on. `own` is closed with that link."""
        link, is_greeted = RouterLink(stub), False
        try:
            with _surviving_the_link():
                is_greeted = await link.is_greeted()
        finally:
            if not is_greeted:
                link.close()
        if is_greeted:
            if self._link:
                self._link.leave()
            self._link, self.stub = link, stub
            self._is_unlinked.clear()
            if self._model_identity:
                link.announce(self._model_identity)
            self._send_waiting(link)
            self._run(self._read(link, own))
        return is_greeted

    def _send_waiting(self, link: RouterLink) -> None:
        for entry in self._open.values():
            if entry.link is None:
                if entry.deadline is not None:
                    entry.request.timeout_seconds = max(entry.deadline - time.monotonic(), 1e-3)
                entry.link = link
                link.submit(entry.request)

    async def _read(self, link: RouterLink, own: grpc.aio.Channel | None) -> None:
        try:
            with _surviving_the_link():
                async for batch in link.batches:
                    tokens = filter(self._note_token, read_tokens(batch.tokens))
                    self._deliver([*tokens, *filter(self._note, batch.outputs)])
            if link is self._link or link.request_ids:
                self._on_lost(link)
        finally:
            link.close()
            if own:
                await own.close(_CLOSE_SECONDS)

    def _on_lost(self, link: RouterLink) -> None:
        now = time.monotonic()
        logger.warning("the router was lost with %d requests open", len(link.request_ids))
        for entry in map(self._open.__getitem__, link.request_ids):
            entry.link, entry.waiting_since = None, now
            entry.num_lost_routers += 1
        if link is self._link:
            self._link, self._lost_at, self.stub = None, now, self._stubs[0]
            self._is_unlinked.set()
        self._give_up()
        if self._link:
            self._send_waiting(self._link)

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
            if entry.link:
                entry.link.forget(output.request_id)
        return True

    def _give_up(self) -> None:
        now, ended = time.monotonic(), []
        for request_id, entry in self._open.items():
            if entry.link:
                continue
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


async def _probe(stub: "RouterAsyncStub") -> router_pb2.Cluster:
    return await stub.GetCluster(router_pb2.GetClusterRequest(is_probe=True), timeout=2)


@contextmanager
def _surviving_the_link() -> Iterator[None]:
    try:
        yield
    except (grpc.aio.AioRpcError, TimeoutError) as error:
        logger.debug("the stream to the router ended: %r", error)
    except Exception:
        logger.exception("the stream to the router failed")

"""One stream of requests and outputs between a gateway and a router."""

import asyncio
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from cluster_api.outbox import Outbox
from cluster_api.proto.generation_pb2 import GenerateRequest
from cluster_api.proto.router_pb2 import RelayOutputs, RelayRequests

if TYPE_CHECKING:
    from cluster_api.proto.router_pb2_grpc import RouterAsyncStub

# A frozen router accepts a connection and then says nothing.
_GREETING_SECONDS = 3.0

# A request, the id of one to cancel, or any other news.
_Item = GenerateRequest | str | RelayRequests


class RouterLink:
    """Owns one `Relay` call, and the ids of the requests that are open on it.

    Only the event loop calls it. After `leave`, it closes with its last request.
    """

    def __init__(self, stub: "RouterAsyncStub") -> None:
        self._outbox = Outbox[_Item]()
        self._call = stub.Relay(_pack(batch) async for batch in self._outbox.batches(_size_of))
        self.batches: AsyncIterator[RelayOutputs] = aiter(self._call)
        """Reading it raises CancelledError once the link is closed."""
        self.request_ids: dict[str, None] = {}
        self._is_leaving = False

    async def is_greeted(self) -> bool:
        """Raises TimeoutError or grpc.aio.AioRpcError."""
        return await asyncio.wait_for(anext(self.batches, None), _GREETING_SECONDS) is not None

    def announce(self, model_identity: dict[str, str]) -> None:
        self._outbox.put(RelayRequests(model_identity=model_identity))

    def submit(self, request: GenerateRequest) -> None:
        self.request_ids[request.request_id] = None
        self._outbox.put(request)

    def cancel(self, request_id: str) -> None:
        self._outbox.put(request_id)
        self.forget(request_id)

    def forget(self, request_id: str) -> None:
        del self.request_ids[request_id]
        self._close_if_spent()

    def leave(self) -> None:
        """It gets no more requests."""
        self._is_leaving = True
        self._outbox.put(RelayRequests(is_leaving=True))
        self._close_if_spent()

    def close(self) -> None:
        self._call.cancel()
        self._outbox.close()

    def _close_if_spent(self) -> None:
        if self._is_leaving and not self.request_ids:
            self.close()


def _size_of(item: _Item) -> int:
    return len(item) if isinstance(item, str) else item.ByteSize()


def _pack(items: list[_Item]) -> RelayRequests:
    packed = RelayRequests(
        requests=[item for item in items if isinstance(item, GenerateRequest)],
        cancels=[item for item in items if isinstance(item, str)],
    )
    for item in items:
        if isinstance(item, RelayRequests):
            packed.MergeFrom(item)
    return packed

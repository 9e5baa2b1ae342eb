"""What the two clients share."""

import random
from collections.abc import Sequence
from typing import Any

import grpc

from baton_client.continuation import Continuation
from baton_client.generation_pb2 import GenerateRequest, Output
from baton_client.text_pb2 import ChatOutput, ChatRequest

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # So that a frozen or cut-off router is noticed.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 6000),
    ("grpc.http2.ping_timeout_ms", 6000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)


class BaseClient:
    """Owns one channel for each address. Threads or tasks may share it."""

    _grpc: Any

    def __init__(
        self,
        routers: str | Sequence[str] = (),
        *,
        gateway: str | None = None,
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        patience_seconds: float = 10.0,
    ) -> None:
        """Addresses are HOST:PORT: `routers` serve `generate`, and `gateway` serves `chat`.

        A stream fails once no router has given it a token for `patience_seconds` after a break.
        """
        self._credentials, self._patience_seconds = credentials, patience_seconds
        self._metadata = [("authorization", f"Bearer {api_key}")] if api_key else []
        self._channels: list[Any] = []
        self._routers = [
            self._open(address, "/baton.v1.Router/Generate", GenerateRequest, Output)
            for address in ([routers] if isinstance(routers, str) else routers)
        ]
        self._gateway = gateway and self._open(
            gateway, "/baton.v1.Text/Chat", ChatRequest, ChatOutput
        )

    def _open(self, address: str, method: str, request: Any, output: Any) -> Any:
        if self._credentials:
            channel = self._grpc.secure_channel(address, self._credentials, _OPTIONS)
        else:
            channel = self._grpc.insecure_channel(address, _OPTIONS)
        self._channels.append(channel)
        return channel.unary_stream(method, request.SerializeToString, output.FromString)

    def _begin(self, request: GenerateRequest) -> tuple[Continuation, list[Any]]:
        """Also gives the routers in an order of this request's own, which spreads the load."""
        if not self._routers:
            raise ValueError("generate needs the address of a router")
        answer = Continuation(request, len(self._routers), self._patience_seconds)
        return answer, random.sample(self._routers, len(self._routers))

    def _call_chat(self, request: ChatRequest) -> Any:
        if not self._gateway:
            raise ValueError("chat needs `gateway`, the address of a gateway's gRPC port")
        return self._gateway(request, metadata=self._metadata)

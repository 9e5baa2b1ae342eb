"""gRPC servers and channels, with the options that every link shares."""

import ssl
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self

import grpc

from cluster_api.access import Access
from cluster_api.config import Config
from cluster_api.config.security import TlsConfig
from cluster_api.errors import UserError
from cluster_api.guard import Guard

_MAX_MESSAGE_BYTES = 512 << 20  # a million-token prompt with its images
_OPTIONS = (
    ("grpc.max_send_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    # Both ends ping, so that each notices a frozen or cut-off peer.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 6000),
    ("grpc.http2.ping_timeout_ms", 6000),
    ("grpc.http2.max_pings_without_data", 0),
)
_SERVER_OPTIONS = (
    *_OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.server_handshake_timeout_ms", 10_000),  # for a connection that says nothing
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
)
_CHANNEL_OPTIONS = (
    *_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),
)


class _ChannelWithSecret(grpc.aio.Channel):
    """Not interceptors: they wrap each call in another, which streams and cancels differently."""

    def __init__(self, channel: grpc.aio.Channel, secret: str) -> None:
        self._channel, self._metadata = channel, (("authorization", f"Bearer {secret}"),)

    def unary_unary(self, *args: Any, **kwargs: Any) -> Any:
        return partial(self._channel.unary_unary(*args, **kwargs), metadata=self._metadata)

    def unary_stream(self, *args: Any, **kwargs: Any) -> Any:
        return partial(self._channel.unary_stream(*args, **kwargs), metadata=self._metadata)

    def stream_unary(self, *args: Any, **kwargs: Any) -> Any:
        return partial(self._channel.stream_unary(*args, **kwargs), metadata=self._metadata)

    def stream_stream(self, *args: Any, **kwargs: Any) -> Any:
        return partial(self._channel.stream_stream(*args, **kwargs), metadata=self._metadata)

    def get_state(self, try_to_connect: bool = False) -> grpc.ChannelConnectivity:
        return self._channel.get_state(try_to_connect)

    async def wait_for_state_change(self, last_observed_state: grpc.ChannelConnectivity) -> None:
        await self._channel.wait_for_state_change(last_observed_state)

    async def channel_ready(self) -> None:
        await self._channel.channel_ready()

    async def close(self, grace: float | None = None) -> None:
        await self._channel.close(grace)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_server(
    config: Config,
    port: int,
    access: Access | None = None,
    options: Mapping[str, int] | None = None,
    longest_context: Callable[[], int] = lambda: 0,
) -> grpc.aio.Server:
    """A server bound to the configured host, not yet started. It checks keys before any handler."""
    guard = Guard(access or Access(config.security), longest_context)
    merged = {**dict(_SERVER_OPTIONS), **(options or {})}
    server = grpc.aio.server(options=[*merged.items()], interceptors=[guard])
    address, tls = join_address(config.host, port), config.security.tls
    try:
        if tls.cert_file and tls.key_file:
            check_certificate(tls)
            pair = _read(tls.key_file), _read(tls.cert_file)
            server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        raise UserError(f"cannot listen on {config.host} port {port}: is it in use?") from error
    return server


def open_channel(config: Config, address: str) -> grpc.aio.Channel:
    """To another component. Every call on it carries the cluster secret."""
    tls, secret = config.security.tls, config.security.cluster_secret
    if tls.cert_file:
        name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
        trust = grpc.ssl_channel_credentials(_read(tls.ca_file or tls.cert_file))
        channel = grpc.aio.secure_channel(address, trust, options=[*_CHANNEL_OPTIONS, *name])
    else:
        channel = grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)
    return _ChannelWithSecret(channel, secret.get_secret_value()) if secret else channel


def check_certificate(tls: TlsConfig) -> None:
    """Raises UserError. gRPC would report a bad certificate as a port that it cannot bind."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tls.cert_file or "", tls.key_file)
    except OSError as error:
        raise UserError(f"cannot load {tls.cert_file} with {tls.key_file}: {error}") from None


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"cannot read the TLS file {path}: {error.strerror}") from None

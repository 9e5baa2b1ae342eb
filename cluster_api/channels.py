"""gRPC servers and channels, with the options that every link shares."""

import grpc

from cluster_api.config import Config
from cluster_api.errors import UserError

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


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_server(config: Config, port: int) -> grpc.aio.Server:
    """A server bound to the configured host, not yet started."""
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    try:
        server.add_insecure_port(join_address(config.host, port))
    except RuntimeError as error:
        raise UserError(f"cannot listen on {config.host} port {port}: is it in use?") from error
    return server


def open_channel(config: Config, address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)

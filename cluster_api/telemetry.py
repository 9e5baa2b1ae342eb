"""Starting the logs, the traces and the metrics endpoint of one process."""

from collections.abc import Callable
from functools import partial
from typing import Any

from prometheus_client import (
    CONTENT_TYPE_LATEST,
    disable_created_metrics,
    generate_latest,
    start_http_server,
)

from cluster_api.access import Access, read_key
from cluster_api.channels import join_address
from cluster_api.config import Config
from cluster_api.errors import UserError
from cluster_api.logs import configure_logs
from cluster_api.tracing import configure_tracing


def start_logging(config: Config, component: str) -> None:
    """Logs and traces. Call it before importing vLLM, whose import already logs."""
    configure_logs(config.telemetry, component)
    configure_tracing(config.telemetry, component)
    disable_created_metrics()  # type: ignore[no-untyped-call]


def serve_metrics(config: Config, port: int, access: Access | None = None) -> str:
    """Serve this process's metrics, on any free port if 0, and return their URL.

    A process that counts tenants' tokens gives its `access`.
    """
    try:
        server, _ = start_http_server(port, config.host)
    except OSError as error:
        raise UserError(f"cannot serve metrics on port {port}: {error.strerror}") from error
    if access:
        server.set_app(partial(_answer_scrape, access))
    return f"http://{join_address(config.reachable_host, server.server_port)}/metrics"


def _answer_scrape(
    access: Access, request: dict[str, Any], start: Callable[..., Any]
) -> list[bytes]:
    key = read_key(request.get("HTTP_AUTHORIZATION"), request.get("HTTP_X_API_KEY"))
    start("200 OK", [("content-type", CONTENT_TYPE_LATEST)])
    return [access.visible_metrics(generate_latest(), key)]

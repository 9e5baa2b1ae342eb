"""Logs and the metrics endpoint of one process."""

import logging

from prometheus_client import start_http_server

from cluster_api.channels import join_address
from cluster_api.config import Config
from cluster_api.errors import UserError


def start_logging(config: Config, component: str) -> None:
    logging.basicConfig(
        level=config.telemetry.log_level.upper(),
        format=f"%(asctime)s {component} %(levelname)s %(message)s",
    )


def serve_metrics(config: Config, port: int) -> str:
    """Serve this process's metrics, on any free port if 0, and return their URL."""
    try:
        server, _ = start_http_server(port, config.host)
    except OSError as error:
        raise UserError(f"cannot serve metrics on port {port}: {error.strerror}") from error
    return f"http://{join_address(config.reachable_host, server.server_port)}/metrics"

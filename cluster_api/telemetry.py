"""Starting the logs, the traces and the metrics endpoint of one process."""

from prometheus_client import disable_created_metrics, start_http_server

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


def serve_metrics(config: Config, port: int) -> str:
    """Serve this process's metrics, on any free port if 0, and return their URL."""
    try:
        server, _ = start_http_server(port, config.host)
    except OSError as error:
        raise UserError(f"cannot serve metrics on port {port}: {error.strerror}") from error
    return f"http://{join_address(config.reachable_host, server.server_port)}/metrics"

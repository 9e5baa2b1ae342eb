from typing import Annotated, Literal

from pydantic import Field

from cluster_api.config.section import Section


class TelemetryConfig(Section):
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """Of Baton's own logs. `VLLM_LOGGING_LEVEL` sets vLLM's."""
    log_format: Literal["text", "json"] = "text"
    """With `json`, each record is one object on one line, vLLM's included."""
    log_requests: bool = True
    """Whether each process logs a line when its part of a request ends. Never its text."""
    vllm_metrics: bool = True
    """Whether workers export vLLM's own `vllm:` metrics."""
    otlp_endpoint: Annotated[str, Field(pattern=r"^https?://\S+$")] | None = None
    """An OpenTelemetry collector, such as `http://collector:4318`. Unset, nothing is traced."""
    otlp_protocol: Literal["http", "grpc"] = "http"
    """Collectors usually take `http` on port 4318 and `grpc` on 4317."""
    trace_ratio: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of requests to trace, among those that bring no `traceparent` of their own."""

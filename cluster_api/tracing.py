"""One OpenTelemetry trace for each request, handed from process to process as a `traceparent`.

OpenTelemetry is imported only where a collector is configured. A process without one records
nothing, and still hands the context on.
"""

import re
import secrets
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, Literal

from cluster_api.config.telemetry import TelemetryConfig

Attributes = Mapping[str, str | int | float | bool | None]
Kind = Literal["SERVER", "INTERNAL"]

TRACEPARENT: ContextVar[str] = ContextVar("baton_traceparent", default="")
"""In a gateway, the context of the HTTP request that this task serves."""

_FORMAT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_tracer: Any = None


class Span:
    """Starts when made. Times are seconds since the epoch; attributes get the prefix `baton.`."""

    __slots__ = ("_span", "traceparent")

    def __init__(
        self, name: str, parent: str, kind: Kind = "SERVER", started_at: float | None = None
    ) -> None:
        """A malformed `parent` starts a new trace, as W3C Trace Context asks."""
        self.traceparent = parent if _FORMAT.fullmatch(parent) else ""
        """The parent of whatever this span causes."""
        self._span: Any = None
        if _tracer is not None:
            self._begin(name, kind, started_at)

    @property
    def trace_id(self) -> str:
        return self.traceparent[3:35]

    def event(self, name: str, attributes: Attributes) -> None:
        if self._span is not None:
            self._span.add_event(name, _named(attributes))

    def stage(
        self,
        name: str,
        started_at: float,
        ended_at: float,
        attributes: Attributes | None = None,
        error: str = "",
    ) -> None:
        """Add a child that is already over."""
        if self._span is not None:
            child = Span(name, self.traceparent, "INTERNAL", started_at)
            child.end(attributes or {}, error, ended_at)

    def end(self, attributes: Attributes, error: str = "", ended_at: float | None = None) -> None:
        if self._span is None:
            return
        from opentelemetry.trace import StatusCode

        span, self._span = self._span, None
        span.set_attributes(_named(attributes))
        if error:
            span.set_status(StatusCode.ERROR, error)
        span.end(_nanoseconds(ended_at))

    def _begin(self, name: str, kind: Kind, started_at: float | None) -> None:
        from opentelemetry.trace import SpanKind
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        parent = TraceContextTextMapPropagator().extract({"traceparent": self.traceparent})
        span = _tracer.start_span(name, parent, SpanKind[kind], start_time=_nanoseconds(started_at))
        own = span.get_span_context()
        if own.is_valid:  # OTEL_SDK_DISABLED gives spans without ids
            self.traceparent = f"00-{own.trace_id:032x}-{own.span_id:016x}-{own.trace_flags:02x}"
        self._span = span if span.is_recording() else None


def configure_tracing(config: TelemetryConfig, component: str) -> None:
    global _tracer
    if config.otlp_endpoint is None:
        _tracer = None
        return
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
    from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

    class Ids(RandomIdGenerator):
        """Not from `random`, to which vLLM gives the same seed in every worker."""

        def generate_span_id(self) -> int:
            return secrets.randbits(64) or 1

        def generate_trace_id(self) -> int:
            return secrets.randbits(128) or 1

    kind = component if component in ("gateway", "router") else "worker"
    resource = Resource.create({"service.name": f"baton-{kind}", "baton.component": component})
    sampler = ParentBasedTraceIdRatio(config.trace_ratio)
    # Not the global provider, on which vLLM would open traces of its own.
    provider = TracerProvider(sampler, resource, id_generator=Ids())
    exporter = _exporter(config.otlp_endpoint, config.otlp_protocol)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    _tracer = provider.get_tracer("baton")


def _exporter(endpoint: str, protocol: str) -> Any:
    # Short, because a process waits this long at exit for a collector that is down.
    timeout_seconds = 2
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint, timeout=timeout_seconds)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
    return over_http.OTLPSpanExporter(url, timeout=timeout_seconds)


def _named(attributes: Attributes) -> dict[str, Any]:
    """Names with a dot are OpenTelemetry's own conventions."""
    return {
        name if "." in name else f"baton.{name}": value
        for name, value in attributes.items()
        if value not in (None, "")
    }


def _nanoseconds(seconds: float | None) -> int | None:
    return None if seconds is None else int(seconds * 1e9)

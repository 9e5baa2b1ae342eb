import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from cluster_api.config.telemetry import TelemetryConfig
from cluster_api.tracing import Span, configure_tracing
from tests.support.cluster import wait_for
from tests.support.collector import collector, spans_of

TRACE, CALLER = "ab" * 16, "cd" * 8
PARENT = f"00-{TRACE}-{CALLER}-01"


@contextmanager
def grpc_collector():
    spans = []

    class Service(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            spans.extend(spans_of(request))
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield SimpleNamespace(url=f"http://127.0.0.1:{port}", spans=spans)
    finally:
        server.stop(0)


@pytest.fixture(autouse=True)
def quick_and_tidy(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    yield
    configure_tracing(TelemetryConfig(), "router")


@pytest.mark.parametrize(("protocol", "start"), [("http", collector), ("grpc", grpc_collector)])
def test_spans_reach_a_collector_under_their_caller(protocol, start):
    with start() as sink:
        config = TelemetryConfig(otlp_endpoint=sink.url, otlp_protocol=protocol, trace_ratio=0)
        configure_tracing(config, "decode-0")
        Span("not sampled", "").end({})
        span, now = Span("decode", PARENT), time.time()
        span.stage("pull", now - 2, now, {"moved_bytes": 7}, "it broke")
        span.end({"tenant": "", "tokens": 0})
        wait_for(lambda: len(sink.spans) >= 2)
    pull, decode = sink.spans
    assert (decode.service, decode.trace_id, decode.parent) == ("baton-worker", TRACE, CALLER)
    assert decode.attributes == {"baton.tokens": 0}
    assert span.traceparent.startswith(f"00-{TRACE}-{decode.id}-")
    assert (pull.parent, pull.error, round(pull.seconds, 3)) == (decode.id, "it broke", 2)


def test_workers_whose_random_numbers_have_one_seed_give_different_ids():
    def ids_after_seeding():
        random.seed(0)
        return Span("decode", "").traceparent.split("-")[1:3]

    with collector() as sink:
        configure_tracing(TelemetryConfig(otlp_endpoint=sink.url), "decode-0")
        try:
            assert len({*ids_after_seeding(), *ids_after_seeding()}) == 4
        finally:
            random.seed()


@pytest.mark.parametrize("given", ["", "junk", PARENT + "\n", f"00-{'0' * 32}-{CALLER}-01"])
def test_a_malformed_parent_is_dropped(given):
    assert Span("route", given).traceparent == ""


@pytest.mark.engine
def test_without_a_collector_the_context_passes_and_opentelemetry_stays_unloaded():
    program = f"""
import sys, router.main
from cluster_api import config, telemetry, tracing
telemetry.start_logging(config.Config(), "router")
span = tracing.Span("route", {PARENT!r})
span.end({{}})
print(span.traceparent, [name for name in sys.modules if name.startswith("opentelemetry")])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"{PARENT} []\n"

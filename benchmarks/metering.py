"""What the router's metrics and log line cost, in CPU time.

python benchmarks/metering.py
"""

import contextlib
import os
import time
from collections import Counter

from prometheus_client import CollectorRegistry, Histogram

from cluster_api.config import Config
from cluster_api.proto import generation_pb2 as pb
from cluster_api.telemetry import start_logging
from router.observe.latencies import BOUNDS
from router.observe.meter import RequestMeter

REQUEST = pb.GenerateRequest(request_id="r", packed_token_ids=bytes(400))
PLACED = pb.Output(placement=pb.Placement(prefill_worker="p", decode_worker="d", reason="why"))
TOKEN, LAST = pb.Output(token_ids=[1]), pb.Output(token_ids=[1], finish=pb.FINISH_STOP)


def microseconds(action, count):
    """The best of five runs."""
    runs = []
    for _ in range(5):
        started = time.process_time()
        for _ in range(count):
            action()
        runs.append(time.process_time() - started)
    return 1e6 * min(runs) / count


def whole_request():
    meter = RequestMeter(REQUEST, Counter())
    meter.observe(PLACED)
    meter.observe(LAST)


def main():
    meter = RequestMeter(REQUEST, Counter())
    library = Histogram("gaps", "", buckets=BOUNDS, registry=CollectorRegistry())
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        start_logging(Config(), "router")
        figures = {
            "a token": microseconds(lambda: meter.observe(TOKEN), 200_000),
            "prometheus-client's observe alone": microseconds(
                lambda: library.observe(0.03), 200_000
            ),
            "a request, with its log line": microseconds(whole_request, 2000),
        }
    for name, figure in figures.items():
        print(f"{name}: {figure:.2f} us")


if __name__ == "__main__":
    main()

"""One router's connection to this worker, as the engine's thread sees it."""

from collections.abc import Callable, Iterable

from cluster_api.proto.generation_pb2 import Output
from cluster_api.proto.worker_pb2 import Load, Report
from cluster_api.steady_reports import STEADY_SECONDS, is_steady

# In a pipeline, a stream gets a token from only some of the steps.
_STREAM_SECONDS = 2.0
# Of the cache. Streams grow by less between two reports, and a pull can take more at once.
_NOTABLE_SHARE = 0.01


class RouterSession:
    """Owns the next report to one router, and the ids of its leases. For the engine's thread.

    Reports are numbered without gaps, so that the router notices a lost one. Only a steady
    report is ever skipped, and only for a router that has no stream here.
    """

    def __init__(self, send: Callable[[Report], None]) -> None:
        self._send = send
        self._sequence = 0
        self._sent_load = Load()
        self._steady_until = self._streaming_until = 0.0
        self.report = Report()
        """What the next flush sends."""
        self.needs_hello = True
        self.lease_ids: set[str] = set()
        self.is_dismissed = False
        """Whether this router has let a draining worker go."""

    def flush(self, now: float) -> None:
        """Send the report, unless it would only repeat the last one."""
        report, self.report = self.report, Report()
        if report.HasField("tokens") or report.outputs:
            self._streaming_until = now + _STREAM_SECONDS
        if now < self._streaming_until or not is_steady(report):
            self._steady_until = now
        elif now < self._steady_until and _is_alike(report.load, self._sent_load):
            return
        else:
            self._steady_until, self._sent_load = now + STEADY_SECONDS, report.load
        self._sequence += 1
        report.sequence = self._sequence
        self._send(report)

    def say_busy(self) -> None:
        """From any thread."""
        self._send(Report(is_busy=True))

    def name_suspects(self, attempt_ids: Iterable[str]) -> None:
        self._send(Report(is_busy=True, suspects=attempt_ids))

    def refuse(self, output: Output) -> None:
        self.report.outputs.append(output)


def _is_alike(load: Load, last: Load) -> bool:
    return (
        load.num_running == last.num_running
        and load.num_waiting == last.num_waiting
        and load.num_pending_prefill_tokens == last.num_pending_prefill_tokens
        and abs(load.used_bytes - last.used_bytes) <= _NOTABLE_SHARE * load.capacity_bytes
    )

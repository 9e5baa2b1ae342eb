"""One router's connection to this worker, as the engine's thread sees it."""

from collections.abc import Callable, Iterable

from cluster_api.proto.generation_pb2 import Output
from cluster_api.proto.worker_pb2 import Report


class RouterSession:
    """Owns the next report to one router, and the ids of its leases. For the engine's thread.

    Reports are numbered without gaps, so that the router notices a lost one.
    """

    def __init__(self, send: Callable[[Report], None]) -> None:
        self._send = send
        self._sequence = 0
        self.report = Report()
        """What the next flush sends."""
        self.needs_hello = True
        self.lease_ids: set[str] = set()
        self.is_dismissed = False
        """Whether this router has let a draining worker go."""

    def flush(self) -> None:
        self._sequence += 1
        report, self.report = self.report, Report()
        report.sequence = self._sequence
        self._send(report)

    def say_busy(self) -> None:
        """From any thread."""
        self._send(Report(is_busy=True))

    def name_suspects(self, attempt_ids: Iterable[str]) -> None:
        self._send(Report(is_busy=True, suspects=attempt_ids))

    def refuse(self, output: Output) -> None:
        self.report.outputs.append(output)

"""Reports that say only that a worker goes on decoding, of which it skips most.

A worker steps about 50 times a second, and every router would hear of each step. So a steady report
stands for all the steps like it until the next report, and a router counts those by its own clock.
"""

from cluster_api.proto.worker_pb2 import Report, Step

STEADY_SECONDS = 0.25
"""A worker skips steady reports for this long after one that it has sent."""

_STEADY_FIELDS = {"sequence", "step", "load"}


def is_steady(report: Report) -> bool:
    """Whether it has only a step without prompt tokens, and a load that promises another."""
    if _decode_step(report) is None:
        return False
    return all(field.name in _STEADY_FIELDS for field, _ in report.ListFields())


def _decode_step(report: Report) -> Step | None:
    if report.HasField("tokens"):
        return None
    step = report.step
    is_decoding = step.num_decodes and not step.num_prefill_tokens and report.load.num_running
    return step if is_decoding else None


class SkippedSteps:
    """Counts the steps that one worker did not report to this router."""

    def __init__(self) -> None:
        self._step: Step | None = None
        self._reported_at = 0.0

    def before(self, report: Report, now: float) -> tuple[Step, int] | None:
        """Call with every report. So many steps like this one ran since the last, unreported."""
        step, elapsed = self._step, now - self._reported_at
        # Other news in it need not be looked for: the next step then comes with no gap.
        self._step, self._reported_at = _decode_step(report), now
        if step is None or not (step_seconds := step.seconds) > 0:
            return None
        # A longer silence was a stall, of the worker or of this router.
        count = round(min(elapsed - report.step.seconds, 2 * STEADY_SECONDS) / step_seconds)
        return (step, count) if count > 0 else None

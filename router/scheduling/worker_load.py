"""One worker's load: what this router gave it, checked against what it reports."""

import math
from collections import Counter
from typing import NamedTuple

from cluster_api.proto.worker_pb2 import Hello, Load, Report
from cluster_api.steady_reports import SkippedSteps
from router.cost.model import CostModel, Speed, count_ranks, step_tokens_of
from router.prefix.index import Resumable
from router.scheduling.backlog import PendingPrefill, advance
from router.scheduling.types import WorkerView

_SHARE_SECONDS = 10.0
# A worker that was slow gets no work, and so no chance to show otherwise, unless that fades.
_SLOWDOWN_FADE_SECONDS = 60.0
_SLOWDOWN_GAIN = 0.2
# Within this factor, a worker counts as no different from the others of its kind.
_SLOWDOWN_NOISE = math.log(1.5)
# An agent's next turn usually comes within this long of its last answer.
_RETURN_SECONDS = 30.0


class DecodeReservation(NamedTuple):
    num_tokens: int
    shared: Resumable
    """The snapshot whose rows it starts from. Streams that start from one hold it once."""
    is_deferred: bool = False
    """Its remote prefill is long, and it takes memory here only as that ends."""


class WorkerLoadTracker:
    """Keeps one worker's `view` up to date, so that placing a request rebuilds nothing.

    Owns that view, and the prefills and streams that this router has put on the worker. Called only
    on the router's event loop, by the `ClusterState` and the `Dispatcher`. Each prefill or stream
    that is counted in is counted out once. Load that the worker reports beyond those is another
    router's.
    """

    def __init__(self, hello: Hello, group: str, model: CostModel, now: float) -> None:
        self._model, self._reported_at, self._load = model, now, Load()
        self.sequence = 0
        self.view = WorkerView(hello.worker_id, "", group, model.speed, model.peer, model.pool)
        self._log_slowdown, self._skipped = 0.0, SkippedSteps()
        self._num_streams = self._num_context_tokens = self._num_rows = self._num_deferred_rows = 0
        self._prefills: list[PendingPrefill] = []
        self._shared: Counter[Resumable] = Counter()
        self.describe(hello)

    def describe(self, hello: Hello) -> None:
        view = self.view
        view.role, view.step_tokens = hello.role, step_tokens_of(hello)
        view.row_bytes, view.state_bytes = hello.row_bytes_per_token, hello.state_bytes
        view.num_ranks, view.rank_token_bytes = count_ranks(hello), hello.rank_bytes_per_token
        view.rank_request_bytes = hello.rank_bytes_per_request
        view.max_tokens = hello.max_tokens or view.max_tokens
        view.max_running = hello.max_running or view.max_running
        view.max_prefill_share = hello.max_prefill_share or view.max_prefill_share

    def begin_prefill(self, work: PendingPrefill) -> None:
        self._prefills.append(work)
        self._refresh()

    def end_prefill(self, work: PendingPrefill) -> None:
        self._prefills.remove(work)
        self._refresh()

    def count_unstarted(self, stream: DecodeReservation, change: int) -> None:
        """`change` is 1 when it is placed, and -1 when its prefill ends."""
        self.view.num_unstarted += change
        if stream.is_deferred:
            self._num_deferred_rows += change * (stream.num_tokens - stream.shared.num_tokens)
        self._refresh()

    def count_returning(self, change: int) -> None:
        """`change` is 1 when an answer ends here, and -1 when a turn continues one."""
        self.view.num_returning = max(0.0, self.view.num_returning + change)

    def count_stream(self, stream: DecodeReservation, change: int) -> None:
        """`change` is 1 when it is placed, and -1 when it ends."""
        was_held = stream.shared in self._shared
        self._shared[stream.shared] += change
        if not self._shared[stream.shared]:
            del self._shared[stream.shared]
        num_shared = stream.shared.num_tokens
        self._num_rows += ((stream.shared in self._shared) - was_held) * num_shared
        self._num_rows += change * (stream.num_tokens - num_shared)
        self._num_streams += change
        self._num_context_tokens += change * stream.num_tokens
        self._refresh()

    def on_report(self, report: Report, now: float) -> None:
        view, elapsed = self.view, now - self._reported_at
        self._reported_at, self._load = now, report.load
        kept = math.exp(-elapsed / _SHARE_SECONDS)
        view.prefill_share, view.busy_share = view.prefill_share * kept, view.busy_share * kept
        self._log_slowdown *= math.exp(-elapsed / _SLOWDOWN_FADE_SECONDS)
        view.num_returning *= math.exp(-elapsed / _RETURN_SECONDS)
        for result in report.pulls:
            self._model.observe_pull(result, now)
        if skipped := self._skipped.before(report, now):
            step, count = skipped
            share = -math.expm1(-count * step.seconds / _SHARE_SECONDS)
            view.busy_share = min(1.0, view.busy_share + share)
        if report.HasField("step"):
            step = report.step
            if ratio := self._model.observe_step(step, now):
                surprise = math.log(ratio) - self._log_slowdown
                self._log_slowdown += _SLOWDOWN_GAIN * max(-1.0, min(1.0, surprise))
            share = -math.expm1(-step.seconds / _SHARE_SECONDS)
            view.busy_share = min(1.0, view.busy_share + share)
            if step.num_chunks:
                advance(self._prefills, step.num_prefill_tokens)
                if step.num_decodes:
                    share *= max(0.0, 1 - view.token_gap_seconds / max(step.seconds, 1e-9))
                view.prefill_share = min(1.0, view.prefill_share + share)
        self._refresh()

    def _refresh(self) -> None:
        view, model, load, log = self.view, self._model, self._load, self._log_slowdown
        view.speed = speed = model.speed
        view.peer, view.pool, view.is_measured = model.peer, model.pool, model.is_measured
        view.slowdown = slowdown = math.exp(log) if abs(log) > _SLOWDOWN_NOISE else 1.0
        prefills, streams = len(self._prefills), self._num_streams
        context, spans = self._num_context_tokens, self._prefills
        # What it runs beyond our own requests was sent by another router.
        others = load.num_running + load.num_waiting - max(prefills, streams)
        if others > 0:
            tokens = load.num_pending_prefill_tokens - sum(p.end - p.position for p in spans)
            count = others if view.role == "prefill" else int(tokens > 0)
            prefills += count
            if tokens > 0:
                spans = spans + [PendingPrefill(0, 0, tokens // count)] * count
            if view.role != "prefill":
                streams += others
                context = max(context, load.used_bytes // (view.token_bytes or 1 << 62))
        view.num_prefills, view.num_streams = prefills, streams
        view.prompts, view.backlog_seconds = (), 0.0
        if spans:
            size = view.prompt_step_tokens
            # Steps run full, so prompts share the price of launching one.
            launch = (speed.step + speed.prefill_step) / size
            view.prompts = [(p.rank, _seconds(p, speed, size, launch) * slowdown) for p in spans]
            view.backlog_seconds = sum(seconds for _, seconds in view.prompts)
        view.stream_seconds = speed.stream_seconds(streams, context) * slowdown
        fullness = 0.0
        if capacity := load.capacity_bytes:
            num_rows = self._num_rows - self._num_deferred_rows
            ours = num_rows * view.token_bytes + self._num_streams * view.running_bytes(0)
            view.free_bytes = capacity - max(ours, load.used_bytes)
            fullness = load.parked_bytes / capacity
        # About what a middling turn would lose here. Among idle workers, the emptiest is first.
        view.pressure = (
            view.backlog_seconds
            + 100 * (view.stream_seconds + speed.step * slowdown)
            + 0.1 * view.prefill_share
            + 0.001 * fullness
        )


def _seconds(work: PendingPrefill, speed: Speed, step_tokens: int, launch_seconds: float) -> float:
    kernels = speed.kernel_seconds(work.position, work.end, step_tokens)
    return kernels + (work.end - work.position) * launch_seconds

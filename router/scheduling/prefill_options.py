"""The price of one way to compute a prompt: on which worker, starting from what."""

from typing import NamedTuple

from cluster_api.config.admission import AdmissionConfig
from router.cost.model import RELOAD
from router.scheduling.interference import measure_interference
from router.scheduling.types import PlacementRequest, Source, WorkerView

# Computing again what the cluster holds is charged this many more times: it burns capacity.
_WASTE = 3.0
# And this much however little it is, so that only a far slower pull makes a turn repeat work.
_REPEAT_SECONDS = 0.5
# A second copy of a history evicts another, which is wanted again about this often.
_DISPLACEMENT = 0.1
# A worker is handed this many full steps of prefill ahead, so that it never idles.
_STEPS_AHEAD = 2
# A prompt that overtakes others still waits for the steps under way, and then shares a full one.
_OVERTAKING_STEPS = 2.0
# A pull's order travels with one step, and its result with another.
_PULL_STEPS = 1.5


class PullCandidate(NamedTuple):
    """A snapshot that can be pulled."""

    source: Source
    delay_seconds: float
    """Until its holder is between two steps, and can offer it."""


class PrefillOption(NamedTuple):
    """One worker computing a prompt from token `start`, after pulling `source` if there is one."""

    worker: WorkerView
    source: Source | None
    start: int
    wait_seconds: float
    ahead_seconds: float
    """Of that wait, the prompts that the worker finishes first."""
    compute_seconds: float
    seconds: float
    """Until the prompt is computed."""
    cost: float
    """Those seconds, and the ones that it takes from others."""


def count_rows(worker: WorkerView, request: PlacementRequest) -> int:
    snapshot = request.resumable.get(worker.id)
    return max(snapshot.num_tokens if snapshot else 0, request.rows.get(worker.id, 0))


def count_resumable(worker: WorkerView, request: PlacementRequest) -> int:
    if not worker.state_bytes:
        return count_rows(worker, request)
    snapshot = request.resumable.get(worker.id)
    return snapshot.num_tokens if snapshot else 0


def reload_seconds(worker: WorkerView, request: PlacementRequest) -> float:
    """Until its snapshot is in its cache, if only its host tier has it."""
    if worker.id not in request.on_host:
        return 0.0
    return RELOAD.seconds(worker.rank_bytes(request.resumable[worker.id].num_tokens))


def step_in_progress_seconds(worker: WorkerView) -> float:
    """How long until the worker next reads its commands."""
    longest = 0.0
    for rank in (worker, *worker.lockstep):
        seconds = rank.token_gap_seconds if rank.num_streams else 0.0
        if rank.backlog_seconds:
            seconds += min(rank.backlog_seconds, rank.full_step_seconds)
        longest = max(longest, seconds)
    return longest / 2


def copy_cost(worker: WorkerView, num_tokens: int) -> float:
    """Of holding rows that another worker holds already."""
    seconds = worker.speed.prefill_token
    if worker.role == "prefill":  # what it evicts went on to a decode worker, and can be pulled
        seconds = min(seconds, worker.row_bytes * worker.peer.byte)
    return _DISPLACEMENT * max(0, num_tokens) * seconds


def cheapest_option(
    worker: WorkerView,
    request: PlacementRequest,
    pulls: list[PullCandidate],
    num_behind: float,
    weight: float,
) -> PrefillOption:
    """`pulls` has the longest first. `num_behind` requests wait for this worker in the router."""
    own, rows = count_resumable(worker, request), count_rows(worker, request)
    # A prefill worker leaves the last token to the decode worker.
    end = request.num_tokens - (worker.role == "prefill")
    longest = pulls[0].source.snapshot.num_tokens if pulls else 0
    speed, slowdown, size = worker.speed, worker.slowdown, worker.prompt_step_tokens
    around = measure_interference(worker, request)
    # Beside streams, each step with a prompt is followed by a pause in which only they run.
    pause = 1 / worker.max_prefill_share - 1 if worker.num_writing else 0.0
    full_step = worker.full_step_seconds if worker.backlog_seconds or around.lockstep_backlog else 0

    def price(source: Source | None, start: int, delay: float, moving: float) -> PrefillOption:
        compute = speed.prefill_seconds(start, end, size) * slowdown
        kernels = min(compute, speed.kernel_seconds(start, end, size) * slowdown)
        steps, rank = -(-(end - start) // size), (request.priority, request.num_tokens - start)
        overtaken = [seconds for other, seconds in worker.prompts if other > rank]
        ahead = max(0.0, worker.backlog_seconds - sum(overtaken))
        slow_steps = (_OVERTAKING_STEPS + _PULL_STEPS * bool(source)) * full_step
        wait = ahead + min(max(sum(overtaken), around.lockstep_backlog), slow_steps)
        wait *= 1 + pause
        # While two workers have kernels for one device, each runs at half speed.
        contended = min(kernels, around.device_backlog)
        beside_streams = (steps + 0.5) * worker.stream_seconds
        beside_streams += pause * compute * max(0, steps - 1) / max(1, steps)
        seconds = delay + moving + wait + compute + contended + beside_streams
        seconds += kernels if around.num_device_streams else 0.0
        work = max(0.0, compute - steps * speed.step * slowdown)
        on_prompts = kernels * len(overtaken) + work * (num_behind + around.prefill_share)
        on_prompts += contended * around.num_device_prompts
        on_streams = around.stream_delay_seconds(work, kernels)
        waste = _WASTE * max(0, longest - start) * speed.prefill_token
        waste += _REPEAT_SECONDS * (min(longest, end) - start > 1)
        cost = seconds + on_prompts + weight * on_streams + waste
        cost += copy_cost(worker, longest - rows)
        return PrefillOption(
            worker, source, start, wait, ahead * (1 + pause), compute, seconds, cost
        )

    reloading = reload_seconds(worker, request)
    best = price(None, own, reloading, 0.0)
    for source, delay in pulls:
        if own < (start := source.snapshot.num_tokens) < end:
            link = worker.pool if source.is_pool else worker.peer
            moving = link.seconds(worker.state_bytes + max(0, start - rows) * worker.row_bytes)
            pulled = price(source, start, max(delay, reloading), moving)
            best = pulled if pulled.cost < best.cost else best
    return best


def window_seconds(worker: WorkerView, config: AdmissionConfig) -> float:
    """A worker is handed a prompt that would wait there behind no more than this."""
    window = _STEPS_AHEAD * worker.full_step_seconds
    return min(window, config.first_token_seconds / 4) if config.first_token_seconds else window


def can_start_now(option: PrefillOption, config: AdmissionConfig) -> bool:
    """A worker gets little work ahead, except for prompts that would overtake what it has."""
    if option.worker.num_prefills >= option.worker.max_running:
        return False
    return option.ahead_seconds <= window_seconds(option.worker, config)

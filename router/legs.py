"""The price of one way to compute a prompt: on which worker, starting from what."""

from typing import NamedTuple

from cluster_api.config.admission import AdmissionConfig
from router.plans import Need, Source, WorkerView

# Computing again what the cluster holds is charged this many more times: it burns capacity.
_WASTE = 3.0
# And this much however little it is, so that only a far slower pull makes a turn repeat work.
_REPEAT_SECONDS = 0.5
# A second copy of a history evicts another, which is wanted again about this often.
_DISPLACEMENT = 0.1
# A worker is handed this many full steps of prefill ahead, so that it never idles.
_STEPS_AHEAD = 2


class Origin(NamedTuple):
    """A snapshot that can be pulled."""

    source: Source
    delay_seconds: float
    """Until its holder is between two steps, and can offer it."""


class Leg(NamedTuple):
    worker: WorkerView
    source: Source | None
    start: int
    wait_seconds: float
    compute_seconds: float
    seconds: float
    """Until the prompt is computed."""
    cost: float
    """Those seconds, and the ones that it takes from others."""


def count_rows(worker: WorkerView, need: Need) -> int:
    snapshot = need.resumable.get(worker.id)
    return max(snapshot.num_tokens if snapshot else 0, need.rows.get(worker.id, 0))


def count_resumable(worker: WorkerView, need: Need) -> int:
    if not worker.state_bytes:
        return count_rows(worker, need)
    snapshot = need.resumable.get(worker.id)
    return snapshot.num_tokens if snapshot else 0


def step_in_progress_seconds(worker: WorkerView) -> float:
    """How long until the worker next reads its commands."""
    gap = worker.token_gap_seconds if worker.num_streams else 0.0
    return (gap + min(worker.backlog_seconds, worker.full_step_seconds)) / 2


def copy_cost(worker: WorkerView, num_tokens: int) -> float:
    """Of holding rows that another worker holds already."""
    return _DISPLACEMENT * max(0, num_tokens) * worker.speed.prefill_token


def cheapest_leg(
    worker: WorkerView, need: Need, origins: list[Origin], num_behind: float, weight: float
) -> Leg:
    """`origins` has the longest first. `num_behind` requests wait for this worker in the router."""
    own, rows = count_resumable(worker, need), count_rows(worker, need)
    # A prefill worker leaves the last token to the decode worker.
    end = need.num_tokens - (worker.role == "prefill")
    longest = origins[0].source.snapshot.num_tokens if origins else 0
    num_sharing, backlog = worker.num_prefills, worker.backlog_seconds
    # Streams may come while a decode worker computes, so one more than it has is counted.
    streams = weight * (worker.num_streams + 1) if worker.role == "decode" else 0.0

    def leg(source: Source | None, start: int, delay: float, moving: float) -> Leg:
        compute = worker.speed.prefill_seconds(start, end, worker.step_tokens) * worker.slowdown
        # Prompts share each step, so a short one waits for little of a long one, and delays it
        # by little.
        overlap = min(backlog, num_sharing * compute)
        wait = min(backlog, overlap + worker.full_step_seconds)
        steps = -(-(end - start) // worker.step_tokens)
        beside_streams = (steps + 0.5) * worker.stream_seconds
        seconds = delay + moving + wait + compute + beside_streams
        work = max(0.0, compute - steps * worker.speed.step * worker.slowdown)
        on_others = overlap + work * (streams + num_behind + worker.prefill_share)
        waste = _WASTE * max(0, longest - start) * worker.speed.prefill_token
        waste += _REPEAT_SECONDS * (min(longest, end) - start > 1)
        cost = seconds + on_others + waste + copy_cost(worker, longest - rows)
        return Leg(worker, source, start, wait, compute, seconds, cost)

    best = leg(None, own, 0.0, 0.0)
    for source, delay in origins:
        if own < (start := source.snapshot.num_tokens) < end:
            link = worker.pool if source.is_pool else worker.peer
            moving = link.seconds(worker.state_bytes + max(0, start - rows) * worker.row_bytes)
            pulled = leg(source, start, delay, moving)
            best = pulled if pulled.cost < best.cost else best
    return best


def window_seconds(worker: WorkerView, config: AdmissionConfig) -> float:
    """The backlog up to which a worker is handed any prompt."""
    window = _STEPS_AHEAD * worker.full_step_seconds
    return min(window, config.first_token_seconds / 4) if config.first_token_seconds else window


def can_start(leg: Leg, config: AdmissionConfig) -> bool:
    """A worker gets little work ahead, except for prompts far shorter than those it has."""
    worker, window = leg.worker, window_seconds(leg.worker, config)
    if worker.num_prefills >= worker.max_running:
        return False
    overlap = worker.num_prefills * leg.compute_seconds
    is_shorter = worker.num_prefills <= 2 and 2 * overlap <= worker.backlog_seconds
    return min(worker.backlog_seconds, overlap) <= window or is_shorter

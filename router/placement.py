"""Where a turn runs: a pure function from a view of the cluster to a plan, costed in seconds.

Each decode worker is priced twice: computing the prompt itself, and taking it from the cheapest
prefill worker. Either may first pull a longer snapshot from a peer or from the pool.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from cluster_api.config.admission import AdmissionConfig
from cluster_api.proto.generation_pb2 import ROUTE_AUTO, ROUTE_DISAGGREGATED, ROUTE_LOCAL
from router.prefix.index import POOL_PREFIX
from router.scheduling.interference import refuses_long_prompts
from router.scheduling.prefill_options import (
    PrefillOption,
    PullCandidate,
    can_start_now,
    cheapest_option,
    copy_cost,
    count_resumable,
    count_rows,
    reload_seconds,
    step_in_progress_seconds,
)
from router.scheduling.types import PlacementRequest, Plan, Source, WorkerView

__all__ = ["Plan", "Source", "place"]

# Of the workers that hold the same, only the least loaded are priced.
_NUM_ALIKE = 3
# A prompt is long if it would fill more than this many of a decode worker's steps.
_LONG_STEPS = 2
# A request is placed again only if that saves this many steps of its prompt.
_SPARED_STEPS = 0.25


class _Candidate(NamedTuple):
    """A way to compute the prompt, with the worker that would then decode."""

    is_full: bool
    cost: float
    seconds: float
    prefill: PrefillOption
    decode: WorkerView

    @property
    def is_local(self) -> bool:
        return self.prefill.worker is self.decode


def place(
    workers: Sequence[WorkerView],
    need: PlacementRequest,
    config: AdmissionConfig,
    sources: Sequence[WorkerView] = (),
) -> Plan | None:
    """None if no worker can decode it. `sources` take no work, but can be pulled from."""
    if not any(worker.role == "decode" for worker in workers):
        workers = [replace(worker, role="decode") for worker in workers]  # the engine is the same
    candidates = [
        candidate
        for group, members in _shortlist(workers, need).items()
        for candidate in _candidates(
            members, need, _pull_candidates(group, members, sources, need), config
        )
    ]
    if not candidates:
        return None
    candidates.sort(key=lambda candidate: (candidate.is_full, candidate.cost))
    best = candidates[0]
    can_start = not best.is_full and can_start_now(best.prefill, config)
    if need.num_queued and best.is_local and not can_start:
        # Sparing the prefill workers helps those behind it only if it leaves the queue now.
        return place(workers, replace(need, num_queued=0), config, sources)
    prefill, is_whole = (
        best.prefill,
        count_resumable(best.decode, need) == need.num_tokens - 1,
    )
    return Plan(
        decode=best.decode.id,
        prefill=None if best.is_local else prefill.worker.id,
        source=prefill.source,
        num_cached_tokens=need.num_tokens - 1 if is_whole else prefill.start,
        reason=_explain(
            best, next((o for o in candidates if o.is_local != best.is_local), None), need
        ),
        first_token_seconds=best.seconds,
        wait_seconds=prefill.wait_seconds,
        compute_seconds=prefill.compute_seconds,
        has_room=not best.is_full,
        can_start=can_start,
        is_measured=prefill.worker.is_measured,
        num_first_rows=count_rows(prefill.worker, need),
        num_decode_rows=count_rows(best.decode, need),
        min_resumed_tokens=_count_least_to_resume(prefill, need),
    )


def _count_least_to_resume(option: PrefillOption, need: PlacementRequest) -> int:
    """The index is a step behind, so a worker may have evicted what its plan starts from."""
    if option.source:
        return 0
    others = (held.num_tokens for name, held in need.resumable.items() if name != option.worker.id)
    num_spared = int(_SPARED_STEPS * option.worker.step_tokens)
    return max(0, min(option.start, max(others, default=0)) - num_spared)


class _Members(NamedTuple):
    prefill: list[WorkerView]
    decode: list[WorkerView]
    num_prefill: int


def _shortlist(workers: Sequence[WorkerView], need: PlacementRequest) -> dict[str, _Members]:
    """By group, since only workers of one group exchange snapshots."""
    alike: dict[tuple[object, ...], list[WorkerView]] = {}
    resumable, rows, size = need.resumable.get, need.rows.get, need.num_tokens
    for w in sorted(workers, key=attrgetter("pressure")):
        if size < w.max_tokens:
            has_room = w.num_streams < w.max_running and size * w.token_bytes < w.free_bytes
            kind = w.group, w.role, resumable(w.id), rows(w.id), has_room, w.id in need.on_host
            alike.setdefault(kind, []).append(w)
    groups: dict[str, _Members] = {}
    for same in alike.values():
        prefill, decode, count = groups.get(same[0].group) or _Members([], [], 0)
        is_prefill = same[0].role == "prefill"
        (prefill if is_prefill else decode).extend(same[:_NUM_ALIKE])
        groups[same[0].group] = _Members(prefill, decode, count + is_prefill * len(same))
    return groups


def _pull_candidates(
    group: str, members: _Members, sources: Sequence[WorkerView], need: PlacementRequest
) -> list[PullCandidate]:
    """The best peer and the pool, the longer first."""
    peers = [
        PullCandidate(
            Source(worker.id, snapshot),
            step_in_progress_seconds(worker) + reload_seconds(worker, need),
        )
        for worker in (*members.prefill, *members.decode, *sources)
        if worker.group == group and (snapshot := need.resumable.get(worker.id))
    ]

    def rank(pull: PullCandidate) -> tuple[int, float]:
        return -pull.source.snapshot.num_tokens, pull.delay_seconds

    pulls = sorted(peers, key=rank)[:1]
    pooled = need.resumable.get(POOL_PREFIX + group)
    # The pool is only a hint, so a peer with as much is preferred.
    if pooled and not (pulls and pulls[0].source.snapshot.num_tokens >= pooled.num_tokens):
        pulls.insert(0, PullCandidate(Source(POOL_PREFIX + group, pooled), 0.0))
    return pulls


def _candidates(
    members: _Members, need: PlacementRequest, pulls: list[PullCandidate], config: AdmissionConfig
) -> Iterator[_Candidate]:
    weight, remote = config.stream_delay_weight, None
    if members.prefill and need.route != ROUTE_LOCAL and need.num_tokens > 1:
        behind = need.num_queued / members.num_prefill
        priced = (cheapest_option(w, need, pulls, behind, weight) for w in members.prefill)
        remote = min(priced, key=attrgetter("cost"))
    longest = pulls[0].source.snapshot.num_tokens if pulls else 0
    for decode in members.decode:
        own = decode.speed.stream_seconds(1, need.num_tokens) * decode.slowdown
        gap = decode.token_gap_seconds + own
        backlog, num_streams = decode.backlog_seconds, decode.num_streams
        added = own * num_streams
        if ranks := decode.lockstep:
            # The slowest rank sets the pace, so a stream on any other costs the group nothing.
            slowest = max(rank.token_gap_seconds for rank in ranks)
            num_streams += sum(rank.num_streams for rank in ranks)
            added = max(added, min(own, gap - slowest) * num_streams)
            gap, backlog = max(gap, slowest), max(backlog, *(r.backlog_seconds for r in ranks))
        # Its own answer's duration, and what it adds to the other answers'.
        answer = weight * need.num_output_tokens * (gap + added)
        answer += weight * backlog
        if remote is None or need.route != ROUTE_DISAGGREGATED:
            prefill = cheapest_option(decode, need, pulls, 0.0, weight)
            is_long = need.num_tokens - prefill.start > _LONG_STEPS * decode.step_tokens
            if not (remote and is_long and refuses_long_prompts(decode, need)):
                is_full = _is_full(decode, need, gap, prefill.compute_seconds, config)
                yield _Candidate(is_full, prefill.cost + answer, prefill.seconds, prefill, decode)
        if remote is not None:
            rows = count_rows(decode, need)
            handoff = _handoff_seconds(remote, decode, need.num_tokens - 1 - rows) + gap
            handoff += max(0.0, reload_seconds(decode, need) - remote.seconds)
            cost = remote.cost + handoff + answer + copy_cost(decode, longest - rows)
            is_full = _is_full(decode, need, gap, 0.0, config)
            yield _Candidate(is_full, cost, remote.seconds + handoff, remote, decode)


def _handoff_seconds(remote: PrefillOption, decode: WorkerView, num_rows: int) -> float:
    """Rows move while the prefill runs, except for those of its last step."""
    num_late = min(num_rows, remote.worker.step_tokens)
    early = (num_rows - num_late) * decode.row_bytes * decode.peer.byte
    late = decode.peer.seconds(decode.state_bytes + num_late * decode.row_bytes)
    return max(0.0, early - remote.compute_seconds) + late + step_in_progress_seconds(decode)


def _is_full(
    decode: WorkerView,
    need: PlacementRequest,
    gap: float,
    compute_seconds: float,
    config: AdmissionConfig,
) -> bool:
    if not decode.num_streams:
        return False  # waiting would not make it any emptier
    num_bytes = decode.running_bytes(need.num_tokens + need.num_output_tokens)
    if decode.num_streams >= decode.max_running or num_bytes > decode.free_bytes:
        return True
    if config.inter_token_seconds is None:
        return False
    stall = (decode.backlog_seconds + compute_seconds) / need.num_output_tokens
    return gap / max(0.1, 1 - decode.prefill_share) + stall > config.inter_token_seconds


def _explain(best: _Candidate, rival: _Candidate | None, need: PlacementRequest) -> str:
    prefill = best.prefill
    if prefill.source:
        holder = "the pool" if prefill.source.is_pool else prefill.source.holder
        tier = "'s host tier" if holder in need.on_host else ""
        start = f"pulls {prefill.start} tokens from {holder}{tier} and "
    elif prefill.worker.id in need.on_host:
        start = f"resumes at {prefill.start} tokens from its host tier and "
    else:
        start = f"resumes at {prefill.start} tokens and " if prefill.start else ""
    path = "local" if best.is_local else "disaggregated"
    if need.route != ROUTE_AUTO:
        is_obeyed = best.is_local == (need.route == ROUTE_LOCAL)
        why = "forced" if is_obeyed else "no prefill worker can take it"
    elif rival is None:
        why = "no prefill worker can take it" if best.is_local else "too long for a decoder in use"
    else:
        other = "disaggregated" if best.is_local else "local"
        why = f"{rival.cost - best.cost:.3f} s cheaper than {other}"
        why = f"no room for {other}" if rival.is_full > best.is_full else why
    return (
        f"{path} ({why}): {prefill.worker.id} {start}computes {need.num_tokens - prefill.start}; "
        f"predicted first token in {best.seconds:.3f} s"
    )

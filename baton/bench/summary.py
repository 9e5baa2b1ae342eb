"""A replay's figures. None means that the server did not say."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from baton.bench.replay import TurnResult
from cluster_api.percentiles import Percentiles


@dataclass(frozen=True)
class BenchTargets:
    first_token_seconds: float
    inter_token_seconds: float

    def are_met_by(self, turn: TurnResult) -> bool:
        return (
            turn.first_token_seconds is not None
            and turn.first_token_seconds <= self.first_token_seconds
            and (turn.inter_token_seconds or 0.0) <= self.inter_token_seconds
        )


@dataclass(frozen=True)
class ReuseSummary:
    num_prompt_tokens: int
    num_ideal_computed_tokens: int
    num_computed_tokens: int | None
    computed_over_ideal: float | None
    num_predictions: int
    """A stream that began with a heartbeat has no headers of Baton's, so no prediction."""
    exact_prediction_share: float | None
    """Of those turns, the ones whose reuse the router predicted to the token."""
    miss_reasons: dict[str, int]
    has_real_answers: bool
    """If not, later prompts held drawn tokens in place of the answers, which no cache has seen."""


@dataclass(frozen=True)
class BenchSummary:
    seconds: float
    num_turns: int
    num_failed: int
    num_refusals: int
    errors: dict[str, int]
    first_token_seconds: Percentiles | None
    inter_token_seconds: Percentiles | None
    longest_gap_seconds: Percentiles | None
    targets: BenchTargets
    num_good: int
    goodput_turns_per_second: float
    turns_per_second: float
    output_tokens_per_second: float
    reuse: ReuseSummary
    moved_bytes: int | None
    moved_bytes_per_turn: float | None


def summarise(turns: Sequence[TurnResult], seconds: float, targets: BenchTargets) -> BenchSummary:
    answered = [turn for turn in turns if not turn.error]
    num_good = sum(map(targets.are_met_by, answered))
    moved = [turn.moved_bytes for turn in answered if turn.moved_bytes is not None]
    return BenchSummary(
        seconds=seconds,
        num_turns=len(turns),
        num_failed=len(turns) - len(answered),
        num_refusals=sum(turn.num_refusals for turn in turns),
        errors=dict(Counter(turn.error for turn in turns if turn.error).most_common(5)),
        first_token_seconds=_percentiles(turn.first_token_seconds for turn in answered),
        inter_token_seconds=_percentiles(turn.inter_token_seconds for turn in answered),
        longest_gap_seconds=_percentiles(turn.longest_gap_seconds for turn in answered),
        targets=targets,
        num_good=num_good,
        goodput_turns_per_second=num_good / seconds,
        turns_per_second=len(answered) / seconds,
        output_tokens_per_second=sum(turn.num_output_tokens for turn in answered) / seconds,
        reuse=_reuse(answered),
        moved_bytes=_total(moved),
        moved_bytes_per_turn=sum(moved) / len(moved) if moved else None,
    )


def _reuse(turns: Sequence[TurnResult]) -> ReuseSummary:
    num_tokens = sum(turn.num_prompt_tokens for turn in turns)
    num_ideal = num_tokens - sum(turn.num_ideal_cached_tokens for turn in turns)
    num_cached = _total(turn.num_cached_tokens for turn in turns)
    exact = [
        turn.num_predicted_cached_tokens == (turn.num_cached_tokens or 0)
        for turn in turns
        if turn.num_predicted_cached_tokens is not None
    ]
    return ReuseSummary(
        num_prompt_tokens=num_tokens,
        num_ideal_computed_tokens=num_ideal,
        num_computed_tokens=None if num_cached is None else num_tokens - num_cached,
        computed_over_ideal=None if num_cached is None else (num_tokens - num_cached) / num_ideal,
        num_predictions=len(exact),
        exact_prediction_share=sum(exact) / len(exact) if exact else None,
        miss_reasons=dict(Counter(turn.miss_reason for turn in turns if turn.miss_reason)),
        has_real_answers=all(turn.has_token_ids for turn in turns),
    )


def _total(values: Iterable[int | None]) -> int | None:
    """Some servers leave out a count of zero, so one count shows that the server gives them."""
    given = [value for value in values if value is not None]
    return sum(given) if given else None


def _percentiles(values: Iterable[float | None]) -> Percentiles | None:
    given = [value for value in values if value is not None]
    return Percentiles.of(given) if given else None

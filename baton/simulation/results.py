"""What became of simulated requests, and the figures that sum them up."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from cluster_api.percentiles import Percentiles
from cluster_api.proto.generation_pb2 import Error, Placement


@dataclass(slots=True)
class SimulatedOutcome:
    tenant: str
    sent_at: float
    num_prompt_tokens: int
    num_output_tokens: int
    num_ideal_cached_tokens: int = 0
    placement: Placement | None = None
    error: Error | None = None
    num_cached_tokens: int = 0
    moved_bytes: int = 0
    first_token_at: float = float("inf")
    ended_at: float = float("inf")

    @property
    def first_token_seconds(self) -> float:
        return self.first_token_at - self.sent_at

    @property
    def inter_token_seconds(self) -> float:
        """The mean over its answer."""
        return (self.ended_at - self.first_token_at) / max(1, self.num_output_tokens - 1)


class SimulationTargets(NamedTuple):
    first_token_seconds: float
    inter_token_seconds: float

    def are_met(self, outcome: SimulatedOutcome) -> bool:
        return (
            outcome.first_token_seconds <= self.first_token_seconds
            and outcome.inter_token_seconds <= self.inter_token_seconds
        )


@dataclass(frozen=True)
class SimulationSummary:
    num_requests: int
    num_refused: int
    seconds: float
    first_token_seconds: Percentiles
    inter_token_seconds: Percentiles
    attainment: float
    """The share of all requests, refused ones included, that met both targets."""
    goodput: float
    """Such requests each second."""
    computed_over_ideal: float
    predicted_share: float
    """Of the answered requests, the share whose reuse the router predicted to the token."""
    local_share: float
    moved_bytes: int
    num_late_first_tokens: int = 0
    num_slow_answers: int = 0
    """Of the answered requests, those that missed each target."""
    num_incurable: int = 0
    """Requests that would miss a target even alone on a worker, with a perfect cache."""

    def as_dict(self) -> dict[str, object]:
        return asdict(self)


def summarise(
    outcomes: Sequence[SimulatedOutcome], targets: SimulationTargets, num_incurable: int = 0
) -> SimulationSummary:
    pairs = [(o, o.placement) for o in outcomes if o.placement and o.ended_at < float("inf")]
    served, count = [o for o, _ in pairs], max(1, len(pairs))
    seconds = max((o.ended_at for o in served), default=0.0)
    num_good = sum(map(targets.are_met, served))
    computed = sum(o.num_prompt_tokens - o.num_cached_tokens for o in served)
    ideal = sum(o.num_prompt_tokens - o.num_ideal_cached_tokens for o in served)
    gaps = [o.inter_token_seconds for o in served if o.num_output_tokens > 1]
    return SimulationSummary(
        num_requests=len(outcomes),
        num_refused=sum(o.error is not None for o in outcomes),
        seconds=seconds,
        first_token_seconds=Percentiles.of([o.first_token_seconds for o in served]),
        inter_token_seconds=Percentiles.of(gaps),
        attainment=num_good / max(1, len(outcomes)),
        goodput=num_good / seconds if seconds else 0.0,
        computed_over_ideal=computed / max(1, ideal),
        predicted_share=sum(o.num_cached_tokens == p.num_predicted_cached_tokens for o, p in pairs)
        / count,
        local_share=sum(p.prefill_worker == p.decode_worker for _, p in pairs) / count,
        moved_bytes=sum(o.moved_bytes for o in served),
        num_late_first_tokens=sum(
            o.first_token_seconds > targets.first_token_seconds for o in served
        ),
        num_slow_answers=sum(o.inter_token_seconds > targets.inter_token_seconds for o in served),
        num_incurable=num_incurable,
    )

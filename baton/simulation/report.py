"""Simulated figures as a table, in words and as JSON."""

from collections.abc import Callable, Mapping

from rich.filesize import decimal
from rich.table import Table

from baton.simulation.planner import UNLIMITED_POOL_BYTES, Advice
from baton.simulation.results import SimulationSummary
from baton.simulation.scenario import ClusterShape

_ROWS: dict[str, Callable[[SimulationSummary], str]] = {
    "requests": lambda s: f"{s.num_requests:,}",
    "refused": lambda s: f"{s.num_refused:,}",
    "first token p50": lambda s: f"{s.first_token_seconds.p50:.3f} s",
    "first token p90": lambda s: f"{s.first_token_seconds.p90:.3f} s",
    "first token p99": lambda s: f"{s.first_token_seconds.p99:.3f} s",
    "inter-token p50": lambda s: f"{1000 * s.inter_token_seconds.p50:.1f} ms",
    "inter-token p99": lambda s: f"{1000 * s.inter_token_seconds.p99:.1f} ms",
    "met both targets": lambda s: f"{s.attainment:.1%}",
    "goodput": lambda s: f"{s.goodput:.2f}/s",
    "computed / ideal": lambda s: f"{s.computed_over_ideal:.3f}",
    "reuse predicted": lambda s: f"{s.predicted_share:.1%}",
    "prefilled locally": lambda s: f"{s.local_share:.0%}",
    "moved": lambda s: decimal(s.moved_bytes),
}


def summary_table(summaries: Mapping[str, SimulationSummary]) -> Table:
    table = Table("simulated", box=None)
    for name in summaries:
        table.add_column(name, justify="right")
    for label, show in _ROWS.items():
        table.add_row(label, *map(show, summaries.values()))
    return table


def advice_in_words(advice: Advice, attainment: float) -> str:
    def line(name: str, shape: ClusterShape | None) -> str:
        if shape is None:
            return f"  {name}: none that was tried is enough"
        pool = f"a pool of {decimal(shape.pool_bytes)}" if shape.pool_bytes else "no pool"
        return f"  {name}: {shape} workers, {pool}"

    if advice.best is None:
        shape = max(advice.trials, key=lambda shape: advice.trials[shape].attainment)
        verdict = (
            f"The best, {shape} workers, reached {advice.trials[shape].attainment:.1%}. "
            "Relax the targets, or raise --max-workers if requests still queue."
        )
    elif advice.best.num_prefill:
        verdict = "Disaggregation does better."
    else:
        verdict = "A colocated deployment (--prefill 0) does as well or better."
    heading = f"Simulated, not measured. For {attainment:.0%} of requests to meet both targets:"
    lines = line("disaggregated", advice.disaggregated), line("colocated", advice.colocated)
    return "\n".join((heading, *lines, verdict))


def advice_as_dict(advice: Advice) -> dict[str, object]:
    def trial(shape: ClusterShape | None) -> dict[str, object] | None:
        if shape is None:
            return None
        pool_bytes = None if shape.pool_bytes == UNLIMITED_POOL_BYTES else shape.pool_bytes
        return {**vars(shape), "pool_bytes": pool_bytes, **advice.trials[shape].as_dict()}

    return {
        "advised": advice.best and ("disaggregated" if advice.best.num_prefill else "colocated"),
        "disaggregated": trial(advice.disaggregated),
        "colocated": trial(advice.colocated),
        "trials": [trial(shape) for shape in advice.trials],
    }

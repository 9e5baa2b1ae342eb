"""Simulated figures as a table, in words and as JSON."""

from collections.abc import Callable, Mapping

from rich.filesize import decimal
from rich.table import Table

from baton.simulation.planner import UNLIMITED_POOL_BYTES, Advice
from baton.simulation.results import SimulationSummary
from baton.simulation.scenario import ClusterShape, Scenario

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


def describe_trial(shape: ClusterShape, summary: SimulationSummary) -> str:
    """One line of a plan's progress."""
    return f"{shape}, {_pool_of(shape)}: {summary.attainment:.1%} ({_misses(summary)})"


def advice_in_words(advice: Advice, attainment: float) -> str:
    def line(name: str, shape: ClusterShape | None) -> str:
        if shape is None:
            return f"  {name}: none that was tried is enough"
        return f"  {name}: {shape} workers, {advice.count_gpus(shape)} GPUs, {_pool_of(shape)}"

    shape = advice.best or max(advice.trials, key=lambda shape: advice.trials[shape].attainment)
    summary = advice.trials[shape]
    lines = [
        f"Simulated, not measured. For {attainment:.0%} of requests to meet both targets:",
        line("disaggregated", advice.disaggregated),
        line("colocated", advice.colocated),
        _verdict(advice, shape, attainment),
        f"Of {summary.num_requests:,} requests on {shape} workers: {_misses(summary)}.",
    ]
    if summary.num_incurable:
        lines.append(
            f"No size cures {summary.num_incurable:,} of the misses: those requests are too slow "
            "even alone on a worker, with a perfect cache."
        )
    return "\n".join(lines)


def assumptions_in_words(scenario: Scenario, speeds: str) -> str:
    """`speeds` says where the hardware's figures came from."""
    first, gap = scenario.targets
    prefill, decode = scenario.hardware.prefill, scenario.hardware.decode
    return "\n".join(
        (
            "It assumes:",
            f"  traffic: {len(scenario.clients):,} sessions, {scenario.num_requests:,} requests",
            f"  targets: a first token within {first:g} s, and {1000 * gap:g} ms between tokens",
            f"  speeds: {speeds}",
            f"  workers: {prefill.num_ranks} GPUs for prefill and {decode.num_ranks} for decode, "
            f"with {decimal(decode.capacity_bytes)} of cache on each decode rank",
            f"  host tiers: {decimal(prefill.host_tier_bytes)} for each prefill rank, "
            f"and {decimal(decode.host_tier_bytes)} for each decode rank",
            "  that more never does worse, and that nothing fails: add spare workers",
        )
    )


def _verdict(advice: Advice, shape: ClusterShape, attainment: float) -> str:
    summary = advice.trials[shape]
    if advice.best is None:
        is_curable = summary.num_incurable <= (1 - attainment) * summary.num_requests
        remedy = "Relax the targets" + (", or raise --max-workers." if is_curable else ".")
        return f"The best, {shape} workers, reached {summary.attainment:.1%}. {remedy}"
    if not advice.is_clear and (rival := advice.rival):
        return (
            f"No clear difference: {shape} workers reach {summary.attainment:.1%} and {rival} "
            f"{advice.trials[rival].attainment:.1%}, which this many requests cannot tell apart."
        )
    if shape.num_prefill:
        return "Disaggregation does better."
    return "A colocated deployment (--prefill 0) does as well or better."


def _pool_of(shape: ClusterShape) -> str:
    if shape.pool_bytes == UNLIMITED_POOL_BYTES:
        return "an unlimited pool"
    return f"a pool of {decimal(shape.pool_bytes)}" if shape.pool_bytes else "no pool"


def _misses(summary: SimulationSummary) -> str:
    return (
        f"{summary.num_late_first_tokens:,} late first tokens, "
        f"{summary.num_slow_answers:,} slow answers, {summary.num_refused:,} refused"
    )


def advice_as_dict(advice: Advice) -> dict[str, object]:
    def trial(shape: ClusterShape | None) -> dict[str, object] | None:
        if shape is None:
            return None
        pool_bytes = None if shape.pool_bytes == UNLIMITED_POOL_BYTES else shape.pool_bytes
        sizes = {"pool_bytes": pool_bytes, "num_gpus": advice.count_gpus(shape)}
        return {**vars(shape), **sizes, **advice.trials[shape].as_dict()}

    return {
        "advised": advice.best and ("disaggregated" if advice.best.num_prefill else "colocated"),
        "is_clear": advice.is_clear,
        "disaggregated": trial(advice.disaggregated),
        "colocated": trial(advice.colocated),
        "trials": [trial(shape) for shape in advice.trials],
    }

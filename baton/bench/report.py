"""A replay's figures, for a terminal."""

from dataclasses import astuple

from rich.console import Group
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from baton.bench.summary import BenchSummary

_UNKNOWN = "not reported by the server"


def render(summary: BenchSummary) -> Group:
    latency = Table("milliseconds", "p50", "p90", "p99", "max", box=None)
    for column in latency.columns[1:]:
        column.justify = "right"
    for name, values in (
        ("first token", summary.first_token_seconds),
        ("inter-token, mean of a turn", summary.inter_token_seconds),
        ("inter-token, longest of a turn", summary.longest_gap_seconds),
    ):
        if values:
            latency.add_row(name, *(f"{1000 * each:,.1f}" for each in astuple(values)))
    totals = Table(box=None, show_header=False)
    for name, value in _totals(summary):
        totals.add_row(name, Text("".join(c if c.isprintable() else " " for c in value)))
    return Group(latency, "", totals)


def _totals(summary: BenchSummary) -> list[tuple[str, str]]:
    reuse, targets = summary.reuse, summary.targets
    turns = (
        f"{summary.num_turns:,} in {summary.seconds:.1f} s; "
        f"{summary.num_failed:,} failed, {summary.num_refusals:,} refusals"
    )
    throughput = (
        f"{summary.turns_per_second:,.2f} turns/s, "
        f"{summary.output_tokens_per_second:,.0f} output tokens/s"
    )
    goodput = (
        f"{summary.goodput_turns_per_second:,.2f} turns/s ({summary.num_good:,} turns within "
        f"{targets.first_token_seconds:g} s and {1000 * targets.inter_token_seconds:g} ms a token)"
    )
    prompts = (
        f"{reuse.num_prompt_tokens:,}; an ideal cache computes {reuse.num_ideal_computed_tokens:,}"
    )
    computed = moved = _UNKNOWN
    if reuse.num_computed_tokens is not None:
        computed = (
            f"{reuse.num_computed_tokens:,} ({reuse.computed_over_ideal:.3f} times the ideal)"
        )
    if summary.moved_bytes is not None and summary.moved_bytes_per_turn is not None:
        each = decimal(round(summary.moved_bytes_per_turn))
        moved = f"{decimal(summary.moved_bytes)} ({each} a turn)"
    rows = [
        ("turns", turns),
        ("throughput", throughput),
        ("goodput", goodput),
        ("prompt tokens", prompts),
        ("computed", computed),
        ("moved", moved),
    ]
    if reuse.exact_prediction_share is not None:
        share = f"{reuse.exact_prediction_share:.1%} of {reuse.num_predictions:,} turns"
        rows.append(("reuse as predicted", share))
    if reuse.miss_reasons:
        rows.append(("misses", ", ".join(f"{n} {why}" for why, n in reuse.miss_reasons.items())))
    if not reuse.has_real_answers:
        rows.append(("note", "the server gave no token ids, so prompts lack its real answers"))
    return rows + [("error", f"{n} x {error}") for error, n in summary.errors.items()]

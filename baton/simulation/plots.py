"""The clusters that a plan tried, as a picture."""

from typing import BinaryIO

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, ScalarFormatter

from baton.simulation.planner import UNLIMITED_POOL_BYTES, Advice


def plot_advice(advice: Advice, attainment: float, file: BinaryIO, file_format: str) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    met, first = figure.subplots(1, 2)
    sized = {s: t for s, t in advice.trials.items() if s.pool_bytes == UNLIMITED_POOL_BYTES}
    for label, is_split in (("disaggregated, best split", True), ("colocated", False)):
        ranked = sorted((s for s in sized if bool(s.num_prefill) == is_split), key=str)
        ranked.sort(key=lambda shape: (shape.num_workers, sized[shape].attainment))
        best = {shape.num_workers: sized[shape] for shape in ranked}
        met.plot(list(best), [each.attainment for each in best.values()], "o-", label=label)
        first.plot(list(best), [each.first_token_seconds.p90 for each in best.values()], "o-")
    met.axhline(attainment, color="grey", linestyle="--", label="wanted")
    if shape := advice.best:
        at = shape.num_workers, advice.trials[shape].attainment
        met.plot(*at, "k*", markersize=14, label=f"advised: {shape}")
    met.set(title="Requests within both targets (simulated)")
    met.yaxis.set_major_formatter(PercentFormatter(1.0))
    met.legend()
    first.set(title="First token, p90 (simulated)", ylabel="seconds")
    first.set_ylim(bottom=0)
    for axes in (met, first):
        axes.set_xlabel("workers")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(ScalarFormatter())
    figure.savefig(file, format=file_format, dpi=110)

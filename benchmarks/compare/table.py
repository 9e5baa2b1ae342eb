"""The results as a Markdown table and a picture."""

from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

_SESSION_TITLES = {
    "turns": "turns finished",
    "good": "turns within targets",
    "p50_ms": "first token p50, ms",
    "p90_ms": "first token p90, ms",
    "total_rate": "output tokens/s in all",
    "slow_rate": "tokens/s of the slowest tenth",
    "slow_whole_rate": "the same with the wait for the first token",
    "over_ideal": "prompt tokens computed, over the ideal",
    "moved_mb": "MB moved a finished turn",
    "failed": "failed turns",
    "failed_transfers": "failed transfers",
}
_TITLES = {
    **{f"fleet_{key}": f"Fleet of {{}}: {title}" for key, title in _SESSION_TITLES.items()},
    **{f"burst_{key}": f"Cold burst of {{}}: {title}" for key, title in _SESSION_TITLES.items()},
    "warm_ms": "First token on {:,} tokens with {:,} new, ms",
    "warm_computed_tokens": "Tokens computed on {:,} with {:,} new",
    "kernel_ms": "Kernels of a turn on {:,} tokens with {:,} new, ms",
    "chat_ms": "First token of a chat on {:,} tokens with {:,} new, ms",
    "delay_ms": "Lost by each of {} streams to a turn on {:,} tokens with {:,} new, ms",
    "cold_ms": "First token of {:,} cold tokens, ms",
    "handoff_ms": "Added to the colocated engine's, {:,} cold tokens, ms",
    "inter_token_ms": "Inter-token time, {:,} at once, ms",
    "verify_status": "Exit status of `baton verify` under load",
    "departures": "Workers that left service",
}
_PLOTTED = (
    *("fleet_turns", "fleet_good", "fleet_p50_ms", "fleet_p90_ms", "burst_turns"),
    *("warm_ms", "cold_ms", "inter_token_ms"),
)

Measures = dict[str, dict[str, list[float]]]
"""By measure, and then by row."""


def collect(results: dict[str, Any]) -> Measures:
    measures: Measures = {}
    for name, row in results["rows"].items():
        for measure, samples in row["samples"].items():
            measures.setdefault(measure, {})[name] = samples
    for measure, rows in list(measures.items()):
        if measure.startswith("cold_ms/") and "colocated" in rows and len(rows) > 1:
            alone = median(rows["colocated"])
            measures[measure.replace("cold", "handoff")] = {
                name: [each - alone for each in samples]
                for name, samples in rows.items()
                if name != "colocated"
            }
    return dict(sorted(measures.items(), key=lambda item: _order(item[0])))


def _order(measure: str) -> tuple[int, list[int], int]:
    """The figures of one load stand together."""
    kind, *sizes = measure.split("/")
    parts = [each.split("_")[0] for each in _TITLES]
    return parts.index(kind.split("_")[0]), list(map(int, sizes)), list(_TITLES).index(kind)


def render_table(results: dict[str, Any]) -> str:
    names = list(results["rows"])
    lines = [
        f"{results['sizes']['model']} on {results['machine']}: median (least to most).",
        "",
        f"| Measure | {' | '.join(names)} |",
        "|---" * (len(names) + 1) + "|",
    ]
    for measure, rows in collect(results).items():
        cells = (_cell(rows[name]) if name in rows else "" for name in names)
        lines.append(f"| {_title(measure)} | {' | '.join(cells)} |")
    answers = {name: row["details"].get("fixed_answer") for name, row in results["rows"].items()}
    problems = (f"{step}: {problem}" for step, problem in results["errors"].items())
    notes = [*results.get("notes", ()), *problems]
    if len({tuple(answer) for answer in answers.values() if answer}) > 1:
        notes.append(f"The answers to one fixed prompt differ: {answers}")
    return "\n".join([*lines, "", *(f"- {note}" for note in notes)]).rstrip() + "\n"


def plot_results(results: dict[str, Any], path: Path) -> None:
    measures = {m: rows for m, rows in collect(results).items() if m.split("/")[0] in _PLOTTED}
    has_fleet = any(measure.startswith("fleet_") for measure in measures)
    names, num_lines = list(results["rows"]), -(-len(measures) // 2) + 2 * has_fleet
    figure = Figure(figsize=(12, 0.6 + 1.9 * num_lines), layout="constrained")
    figure.suptitle(f"{results['sizes']['model']} on {results['machine']}", parse_math=False)
    if has_fleet:
        _plot_frontier(figure.add_subplot(num_lines, 2, (1, 4)), results)
    for index, (measure, rows) in enumerate(measures.items(), 4 * has_fleet):
        axes = figure.add_subplot(num_lines, 2, index + 1)
        for name, samples in rows.items():
            middle = median(samples)
            spread = [[middle - min(samples)], [max(samples) - middle]]
            bars = axes.barh(name, middle, xerr=spread, color=f"C{names.index(name)}", capsize=3)
            axes.bar_label(bars, [_number(middle)], padding=4)
        axes.set_title(_title(measure), loc="left", fontsize=10)
        axes.margins(x=0.12)
        axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def _plot_frontier(axes: Axes, results: dict[str, Any]) -> None:
    """A line through each row's medians, with a point for each load."""
    for index, (name, row) in enumerate(results["rows"].items()):
        samples, points = row["samples"], []
        for load in sorted(results["sizes"]["loads"]):
            if slow := samples.get(f"fleet_slow_rate/{load}"):
                points.append((median(slow), median(samples[f"fleet_total_rate/{load}"])))
                axes.annotate(str(load), points[-1], xytext=(5, 5), textcoords="offset points")
        axes.plot([x for x, _ in points], [y for _, y in points], f"C{index}o-", label=name)
    axes.set_title("Fleet, by number of sessions", loc="left", fontsize=10)
    axes.set(xlabel=_SESSION_TITLES["slow_rate"], ylabel=_SESSION_TITLES["total_rate"])
    axes.set(xlim=(0, 1.05 * axes.get_xlim()[1]), ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.legend()


def _title(measure: str) -> str:
    kind, *sizes = measure.split("/")
    return _TITLES[kind].format(*map(int, sizes))


def _cell(samples: list[float]) -> str:
    middle, least, most = (_number(pick(samples)) for pick in (median, min, max))
    if len(samples) == 1:
        return f"{middle} (once)"
    return middle if least == most else f"{middle} ({least} to {most})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

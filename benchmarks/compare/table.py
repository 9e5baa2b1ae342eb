"""The results as a Markdown table and a picture."""

from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

_TITLES = {
    "warm_ms": "First token of a warm turn on {:,} tokens, ms",
    "warm_computed_tokens": "Tokens computed in a warm turn on {:,}",
    "cold_ms": "First token of {:,} cold tokens, ms",
    "handoff_ms": "Added to the colocated engine's, {:,} cold tokens, ms",
    "inter_token_ms": "Inter-token time, {:,} at once, ms",
    "goodput": "Sessions: goodput, turns/s",
    "throughput": "Sessions: throughput, turns/s",
    "replay_p50_ms": "Sessions: first token p50, ms",
    "replay_p90_ms": "Sessions: first token p90, ms",
    "replay_inter_token_ms": "Sessions: inter-token p50, ms",
    "moved_mb": "Sessions: MB moved a turn, by the engines' counters",
    "store_mb": "Sessions: of which to and from Mooncake Store",
    "loopback_mb": "Sessions: MB a turn on the loopback interface",
    "computed_over_ideal": "Sessions: prompt tokens computed, over the ideal",
    "predicted_share": "Sessions: share of turns with reuse as predicted",
    "failed_turns": "Sessions: failed turns",
    "failed_transfers": "Sessions: failed transfers",
}
_PLOTTED = ("warm_ms", "handoff_ms", "inter_token_ms", "goodput", "replay_p50_ms", "moved_mb")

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
    order = list(_TITLES)
    return dict(sorted(measures.items(), key=lambda item: order.index(item[0].split("/")[0])))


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
    notes = [f"{step}: {problem}" for step, problem in results["errors"].items()]
    if len({tuple(answer) for answer in answers.values() if answer}) > 1:
        notes.append(f"The answers to one fixed prompt differ: {answers}")
    return "\n".join([*lines, "", *(f"- {note}" for note in notes)]).rstrip() + "\n"


def plot_results(results: dict[str, Any], path: Path) -> None:
    measures = {m: rows for m, rows in collect(results).items() if m.split("/")[0] in _PLOTTED}
    names, num_lines = list(results["rows"]), -(-len(measures) // 2)
    figure = Figure(figsize=(12, 0.6 + 1.9 * num_lines), layout="constrained")
    figure.suptitle(f"{results['sizes']['model']} on {results['machine']}", parse_math=False)
    for index, (measure, rows) in enumerate(measures.items()):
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


def _title(measure: str) -> str:
    kind, _, size = measure.partition("/")
    return _TITLES[kind].format(int(size or 0))


def _cell(samples: list[float]) -> str:
    middle, least, most = (_number(pick(samples)) for pick in (median, min, max))
    if len(samples) == 1:
        return f"{middle} (once)"
    return middle if least == most else f"{middle} ({least} to {most})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"

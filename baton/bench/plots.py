"""A replay's turns, as four charts in one picture."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from baton.bench.replay import TurnResult
from baton.bench.summary import BenchTargets


def plot_replay(turns: Sequence[TurnResult], targets: BenchTargets, path: Path) -> None:
    answered = [turn for turn in turns if not turn.error]
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    first, inter, timeline, reuse = figure.subplots(2, 2).flat
    first_seconds = [turn.first_token_seconds for turn in answered]
    _distribution(first, "First token", first_seconds, targets.first_token_seconds)
    inter_seconds = [turn.inter_token_seconds for turn in answered]
    _distribution(inter, "Mean inter-token time", inter_seconds, targets.inter_token_seconds)
    _timeline(timeline, turns)
    _reuse(reuse, answered)
    figure.savefig(path, dpi=110)


def _distribution(axes: Axes, title: str, seconds: list[float | None], target: float) -> None:
    if given := [1000 * each for each in seconds if each is not None]:
        axes.ecdf(given, label="turns")
    axes.axvline(1000 * target, color="grey", linestyle="--", label="target")
    axes.set(title=title, xlabel="milliseconds", ylabel="share of turns", xscale="log")
    axes.legend()


def _timeline(axes: Axes, turns: Sequence[TurnResult]) -> None:
    for label, marker, chosen in (
        ("first turn", "o", [t for t in turns if not t.error and t.index == 0]),
        ("later turn", ".", [t for t in turns if not t.error and t.index > 0]),
        ("failed", "x", [t for t in turns if t.error]),
    ):
        waits = [1000 * (t.first_token_seconds or t.end_seconds - t.start_seconds) for t in chosen]
        axes.plot([turn.start_seconds for turn in chosen], waits, marker, label=label)
    axes.set(title="First token through the run", xlabel="seconds", ylabel="milliseconds")
    axes.set_ylim(bottom=0)
    axes.legend()


def _reuse(axes: Axes, turns: Sequence[TurnResult]) -> None:
    if any(turn.num_cached_tokens is not None for turn in turns):
        real = (turn.num_prompt_tokens - (turn.num_cached_tokens or 0) for turn in turns)
        axes.plot([0, *accumulate(real)], label="this server")
    ideal = (turn.num_prompt_tokens - turn.num_ideal_cached_tokens for turn in turns)
    axes.plot([0, *accumulate(ideal)], "--", color="grey", label="ideal cache")
    axes.set(title="Prompt tokens computed", xlabel="turns ended", ylabel="tokens")
    axes.legend()

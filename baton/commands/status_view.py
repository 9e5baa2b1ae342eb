"""A cluster's workers and activity, for a terminal."""

from collections.abc import Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from cluster_api.logs import printable

Json = dict[str, Any]

_BARS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 30
_COLOURS = {"prefill": "yellow", "decode": "blue", "ready": "green", "unhealthy": "red"}
_GOOD_OUTCOMES = ("", "stop", "length", "repetition")


def workers_table(workers: list[Json]) -> Table:
    table = Table("worker", "role", "state", "running", "used", "parked", "leased", box=None)
    table.columns[0].no_wrap = True
    for worker in workers:
        sizes = [decimal(worker[f"{use}_bytes"]) for use in ("used", "parked", "leased")]
        state = " ".join(filter(None, [worker["state"], worker["detail"]]))
        table.add_row(
            _text(worker["id"]),
            _text(worker["role"], _COLOURS.get(worker["role"], "")),
            _text(state, _COLOURS.get(worker["state"], "yellow")),
            str(worker["running"]),
            *sizes,
        )
    return table


def activity_view(activity: Json) -> RenderableType:
    """From `/v1/activity`. The requests come last, where a short terminal cuts them off."""
    pools = "   ".join(
        f"{pool['role']}: {pool['ready']} ready, {pool['wanted']} wanted"
        for pool in activity["pools"]
    )
    return Group(
        _text(f" {activity['model']}   {pools}", "bold"),
        "",
        workers_table(activity["workers"]),
        "",
        _traffic_table(activity["last_minute"], activity["intervals"][-_SPARK_WIDTH:]),
        "",
        _requests_table(activity["requests"]),
    )


def _traffic_table(minute: Json, intervals: list[Json]) -> Table:
    table = Table("last minute", "", "trend", box=None)
    for title, name in (("first token", "first_token"), ("between tokens", "inter_token")):
        median, slow = (_seconds(minute[name].get(share)) for share in ("p50", "p95"))
        trend = _spark([interval[name].get("p50") for interval in intervals])
        table.add_row(title, f"{median}, p95 {slow}", trend)
    for title, name in (("requests", "arrived"), ("output tokens", "output_tokens")):
        trend = _spark([_rate(interval, name) for interval in intervals])
        table.add_row(title, f"{_rate(minute, name):,.1f}/s", trend)
    reuse = _reuse(minute)
    trend = _spark([_reuse(interval) for interval in intervals])
    table.add_row("prompt reused", "-" if reuse is None else f"{reuse:.0%}", trend)
    counts = (f"{minute['counts'].get(name, 0):.0f}" for name in ("refused", "failed", "moves"))
    table.add_row("refused, failed, moved", ", ".join(counts), "")
    return table


def _requests_table(requests: list[Json]) -> Table:
    table = Table(box=None, expand=True)
    for title in ("request", "tenant"):
        table.add_column(title, no_wrap=True, max_width=10)
    for title in ("prompt", "reused", "answer", "first"):
        table.add_column(title, no_wrap=True, justify="right")
    table.add_column("placement", no_wrap=True, ratio=1)
    for request in requests:
        story, is_good = "waiting for a place", request["outcome"] in _GOOD_OUTCOMES
        if not is_good:
            story = f"{request['outcome']} {request['error']}"
        elif request["placements"]:
            last = request["placements"][-1]
            path = dict.fromkeys([last["prefill_worker"], last["decode_worker"]])
            story = (
                f"{' > '.join(name.rpartition('-')[0] or name for name in path)}: {last['reason']}"
            )
        table.add_row(
            _text(request["request_id"].split("cmpl-", 1)[-1], "dim"),
            _text(request["tenant"]),
            *(f"{request[f'{name}_tokens']:,}" for name in ("prompt", "cached", "output")),
            _seconds(request.get("first_token_seconds")),
            _text(story, "" if is_good else "red"),
        )
    return table


def _text(given: str, style: str = "") -> Text:
    """Neither Rich's markup nor a terminal's escapes."""
    return Text(printable(given), style)


def _rate(interval: Json, name: str) -> float:
    return float(interval["counts"].get(name, 0) / (interval["seconds"] or 1))


def _reuse(interval: Json) -> float | None:
    reused = sum(_rate(interval, source) for source in ("local", "peer", "pool"))
    total = reused + _rate(interval, "computed")
    return reused / total if total else None


def _seconds(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{1000 * value:.0f} ms" if value < 1 else f"{value:.1f} s"


def _spark(values: Sequence[float | None]) -> Text:
    top = max(filter(None, values), default=1)
    bars = (" " if v is None else _BARS[round(v / top * (len(_BARS) - 1))] for v in values)
    return Text("".join(bars), "cyan")

"""A cluster's parts and activity, for a terminal."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from cluster_api.logs import printable

Json = dict[str, Any]

_BARS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 30
_TRAFFIC_WIDTH = 48
_PADDING = 2
# A column may be cut to this width before another is left out.
_LONG_WIDTH = 24
_DIGEST = re.compile(r"\b([0-9a-f]{8})[0-9a-f]{8,}\b")
_WORKER_SIZES = {"used": "used", "parked": "parked", "host": "host_used", "leased": "leased"}
_COLOURS = {"prefill": "yellow", "decode": "blue", "ready": "green"}
_COLOURS |= {"unhealthy": "red", "unreachable": "red"}
_GOOD_OUTCOMES = ("", "stop", "length", "repetition")


def cluster_view(cluster: Json, width: int) -> RenderableType:
    """From `/v1/cluster`, or `/v1/activity`. Each part takes one line, and each problem a few."""
    parts = [one for kind in ("gateways", "routers", "stores") for one in cluster.get(kind, ())]
    tables = ("", _components_table(parts, width)) if parts else ()
    return Group(_workers_table(cluster["workers"], width), *_problems(cluster["workers"]), *tables)


def activity_view(activity: Json, width: int) -> RenderableType:
    """From `/v1/activity`. The requests come last, where a short terminal cuts them off."""
    pools = "   ".join(
        f"{pool['role']}: {pool['ready']} ready, {pool['wanted']} wanted"
        for pool in activity["pools"]
    )
    num_intervals = max(1, min(_SPARK_WIDTH, width - _TRAFFIC_WIDTH))
    return Group(
        _text(f" {activity['model']}   {pools}", "bold"),
        "",
        cluster_view(activity, width),
        "",
        _traffic_table(activity["last_minute"], activity["intervals"][-num_intervals:]),
        "",
        _requests_table(activity["requests"], width),
    )


def _fit(rows: list[dict[str, Text]], width: int, spare: Sequence[str]) -> Table:
    """One line a row. Columns in `spare` are left out, in that order, until the rest fit.

    Only the widest column is ever cut short.
    """
    sizes = {
        name: max(len(name), *(row[name].cell_len for row in rows)) + _PADDING for name in rows[0]
    }
    for name in spare:
        if sum(min(size, _LONG_WIDTH) for size in sizes.values()) > width:
            sizes.pop(name, None)
    table, widest = Table(box=None), max(sizes, key=lambda name: sizes[name])
    sizes[widest] = max(_PADDING + 4, sizes[widest] + min(0, width - sum(sizes.values())))
    for name, size in sizes.items():
        table.add_column(name, no_wrap=True, width=size - _PADDING)
    for row in rows:
        table.add_row(*(row[name] for name in sizes))
    return table


def _workers_table(workers: list[Json], width: int) -> RenderableType:
    if not workers:
        return Text(" No workers.", "yellow")
    versions = {worker["traits"].get("weights") for worker in workers} - {None}
    rows = [
        {
            "worker": _text(worker["id"]),
            "role": _text(worker["role"], _COLOURS.get(worker["role"], "")),
            "state": _state(worker),
            **({"weights": _weights(worker)} if len(versions) > 1 else {}),
            "running": Text(str(worker["running"])),
            **{
                use: Text(decimal(worker.get(f"{field}_bytes", 0)))
                for use, field in _WORKER_SIZES.items()
            },
        }
        for worker in workers
    ]
    return _fit(rows, width, ["leased", "host", "parked", "used", "role", "running"])


def _problems(workers: list[Json]) -> Iterator[Text]:
    """Below the table, where they have the whole width. Workers that share one share a line."""
    by_detail: dict[str, list[str]] = {}
    for worker in workers:
        if worker["detail"]:
            by_detail.setdefault(_DIGEST.sub(r"\1", worker["detail"]), []).append(worker["id"])
    for detail, (first, *others) in by_detail.items():
        yield _text(f" {first}{f' and {len(others)} more' if others else ''}: {detail}", "yellow")


def _components_table(parts: list[Json], width: int) -> Table:
    rows = [
        {
            "part": _text(part["role"]),
            "address": _text(part["address"]),
            "state": _state(part),
            "load": Text(_load(part) if part["state"] == "ready" else ""),
        }
        for part in parts
    ]
    return _fit(rows, width, ["load"])


def _load(part: Json) -> str:
    if part["role"] in ("gateway", "router"):
        return f"{part['running']} running" if part["role"] == "router" else ""
    on_ssd = f", {decimal(part['ssd_used_bytes'])} on SSD" if part["ssd_used_bytes"] else ""
    return f"{decimal(part['used_bytes'])} of {decimal(part['capacity_bytes'])}{on_ssd}"


def _state(part: Json) -> Text:
    return _text(part["state"], _COLOURS.get(part["state"], "yellow"))


def _weights(worker: Json) -> Text:
    return _text(_DIGEST.sub(r"\1", worker["traits"].get("weights", "")))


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


def _requests_table(requests: list[Json], width: int) -> RenderableType:
    if not requests:
        return Text(" No requests yet.", "dim")
    rows = [
        {
            "request": _text(request["request_id"].split("cmpl-", 1)[-1][:8], "dim"),
            "tenant": _text(request["tenant"][:10]),
            **{
                title: Text(f"{request[f'{name}_tokens']:,}")
                for title, name in (
                    ("prompt", "prompt"),
                    ("reused", "cached"),
                    ("answer", "output"),
                )
            },
            "miss": _text(request["miss_reason"]),
            "first": Text(_seconds(request.get("first_token_seconds"))),
            "placement": _story(request),
        }
        for request in requests
    ]
    return _fit(rows, width, ["answer", "tenant", "placement", "request"])


def _story(request: Json) -> Text:
    if request["outcome"] not in _GOOD_OUTCOMES:
        return _text(f"{request['outcome']} {request['error']}", "red")
    if not request["placements"]:
        return Text("waiting for a place")
    last = request["placements"][-1]
    path = dict.fromkeys([last["prefill_worker"], last["decode_worker"]])
    return _text(
        f"{' > '.join(name.rpartition('-')[0] or name for name in path)}: {last['reason']}"
    )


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

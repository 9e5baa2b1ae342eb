import io

import pytest
from rich.console import Console

from baton.commands import rollout
from baton.commands.status_view import activity_view, cluster_view

OLD, NEW = "3f9a" * 16, "77c0" * 16
SIZES = {f"{use}_bytes": 123_400_000_000 for use in ("used", "parked", "leased", "host_used")}
MISMATCH = f"does not pair with decode-0-0a1b2c3d: weights is '{NEW}', not '{OLD}'"


def worker(name, weights, detail=""):
    known = {"id": name, "role": "decode", "state": "ready", "running": 12, "detail": detail}
    return {**known, **SIZES, "traits": {"weights": weights}}


def part(role, address, state="ready"):
    sizes = {"capacity_bytes": 64 * 10**9, "used_bytes": 10**9, "ssd_used_bytes": 0}
    return {"role": role, "address": address, "state": state, "running": 3, **sizes}


CLUSTER = {
    "workers": [
        worker("decode-0-0a1b2c3d", OLD),
        *(worker(f"decode-{n}-0a1b2c3d", NEW, MISMATCH) for n in (1, 2, 3)),
    ],
    "gateways": [part("gateway", "10.0.0.1:8000")],
    "routers": [part("router", "10.0.0.2:8001"), part("router", "10.0.0.3:8001", "unreachable")],
    "stores": [part("master", "10.0.0.4:8200"), part("store", "10.0.0.5:12860")],
}


def lines_of(view, data, width):
    console = Console(file=io.StringIO(), width=width)
    console.print(view(data, width))
    return console.file.getvalue().splitlines()


@pytest.mark.parametrize("width", [50, 80, 140])
def test_each_part_takes_one_line_and_a_shared_mismatch_at_most_three(width):
    lines = lines_of(cluster_view, CLUSTER, width)
    text, rows = " ".join(" ".join(lines).split()), [line.split() for line in lines]
    assert len(lines) <= 5 + 3 + 7 and "…" not in text
    assert {"decode-1-0a1b2c3d", "ready", NEW[:8]} <= set(rows[2])
    assert "and 2 more: does not pair with decode-0-0a1b2c3d: weights is '77c077c0', not" in text
    assert ["router", "10.0.0.3:8001", "unreachable"] in rows
    assert [row[0] for row in rows[-5:]] == ["gateway", "router", "router", "master", "store"]
    assert ("leased" in text) == (width == 140)


@pytest.mark.parametrize("width", [50, 80, 140])
def test_a_request_takes_one_line_with_its_miss_reason(width):
    minute = {"first_token": {}, "inter_token": {}, "counts": {}, "seconds": 60}
    placed = {"prefill_worker": "p-1", "decode_worker": "d-1", "reason": "because " * 30}
    request = {"request_id": "cmpl-0123456789", "tenant": "editors", "outcome": "stop"}
    request |= {f"{name}_tokens": 100_000 for name in ("prompt", "cached", "output")}
    request |= {"miss_reason": "evicted", "first_token_seconds": 0.25, "placements": [placed]}
    activity = {"model": "k3", "pools": [], "last_minute": minute, "intervals": [minute] * 40}
    last = lines_of(activity_view, {**CLUSTER, **activity, "requests": [request]}, width)[-1]
    assert "100,000" in last and "evicted" in last and "250 ms" in last
    assert ("p > d: because" in last) == (width >= 80)


def test_a_version_of_the_weights_keeps_its_name_on_one_line():
    times = {"p50": 0.349, "p95": 1.786}
    counts = dict.fromkeys(("prefill_workers", "decode_workers", "failed", "refused"), 12)
    version = {"weights": "7beb0fa27af9bdb8", "percent": 100, "requests": 1000, **counts}
    versions = [version | {"first_token": times, "inter_token": times}]
    console = Console(width=80)
    with console.capture() as shown:
        console.print(rollout._table({"by_workers": 0, "moves_sessions": 0, "versions": versions}))
    assert "7beb0fa27af9bdb8" in shown.get()

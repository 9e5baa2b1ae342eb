"""An operator's second day, on one real cluster whose launcher runs in a terminal."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import httpx
import psutil
import pytest

from baton.bench.traces import load_sessions
from baton.bench.workload import count_ideal_prefill_tokens, limit
from baton.launch.local import children_config
from baton.launch.process import is_alive
from cluster_api.proto.generation_pb2 import GenerateRequest
from cluster_api.proto.router_pb2_grpc import RouterStub
from tests.support.agents import events_of
from tests.support.answers import prompt_of
from tests.support.browser import browser_page, open_dashboard
from tests.support.cluster import (
    HOST,
    SMALL_CACHE,
    START_SECONDS,
    baton,
    component,
    free_port,
    wait_for,
)
from tests.support.usage import logged, tenant_tokens

pytestmark = pytest.mark.engine

# It leads a session, and so takes the terminal that it opens.
IN_TERMINAL = """
import os, sys
from cluster_api.exits import end_with_parent
end_with_parent()
os.open(sys.argv[1], os.O_RDWR)
os.execv(sys.executable, [sys.executable, "-m", "baton", *sys.argv[2:]])
"""


def settings(folder, *tenants, **more):
    keys = {name: {"keys": [f"{name}-key"]} for name in tenants}
    gateway = {"trace_path": str(folder / "trace"), "processes": 2}
    security = {"tenants": keys, "admin_key": "admin-key"}
    return json.dumps({"security": security, "gateway": gateway, **more})


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, port, (screen, terminal) = tmp_path_factory.mktemp("site"), free_port(), pty.openpty()
    # Where the launcher would write its children's.
    file, log, url = folder / "config.json", folder / "up.log", f"http://{HOST}:{port}"
    file.write_text(settings(folder, "red"))
    flags = f"--config={file}", f"--port={port}", f"--log-dir={folder}"
    flags += "--", "--response-role=agent", *SMALL_CACHE
    command = [sys.executable, "-c", IN_TERMINAL, os.ttyname(terminal), "up", *flags]
    # Without keep-alive, so that requests spread over the gateway's processes.
    headers = {"x-api-key": "red-key", "connection": "close"}
    with (
        log.open("w") as out,
        subprocess.Popen(command, stdout=out, stderr=out, start_new_session=True) as up,
        httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as http,
        grpc.insecure_channel(f"{HOST}:{port + 1}", [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        try:
            wait_for(lambda: "Preparing" in log.read_text() or up.poll(), 60)
            up.send_signal(signal.SIGHUP)  # before its children can take one
            wait_for(lambda: "Ctrl-C" in log.read_text() or up.poll(), START_SECONDS, "baton up")
            assert up.poll() is None, log.read_text()
            os.close(terminal)
            paths = {"folder": folder, "file": file, "log": log, "url": url, "screen": screen}
            yield SimpleNamespace(**paths, up=up, http=http, stub=RouterStub(channel))
        finally:
            up.terminate()


@contextmanager
def streaming(site, num_tokens):
    """Yields after the first token. What it yields then gets the usage and the log line."""
    body = {"prompt": prompt_of(100, num_tokens), "max_tokens": num_tokens, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    route = {"x-baton-route": "disaggregated"}
    with site.http.stream("POST", "/v1/completions", json=body, headers=route) as response:
        events, seen = events_of(response), SimpleNamespace(headers=response.headers)
        next(events)
        yield seen
        seen.usage = list(events)[-1]["usage"]
    assert seen.usage["completion_tokens"] == num_tokens
    seen.id = response.headers["x-request-id"]
    seen.line = wait_for(lambda: logged(site.folder / "gateway.log", seen.id))


def generate(site, key, num_tokens=3):
    """Over gRPC: the number of tokens, or the error's code."""
    sampling = {"max_tokens": num_tokens, "ignore_eos": True}
    request = GenerateRequest(token_ids=prompt_of(20), sampling=sampling)
    try:
        outputs = site.stub.Generate(request, metadata=[("x-api-key", key)])
        return sum(len(output.token_ids) for output in outputs)
    except grpc.RpcError as error:
        return error.code()


def statuses(site, key):
    return {site.http.get("/v1/models", headers={"x-api-key": key}).status_code for _ in range(12)}


def reload(site, text, answer):
    site.file.write_text(text)
    before = site.log.read_text().count(answer)
    site.up.send_signal(signal.SIGHUP)
    wait_for(lambda: site.log.read_text().count(answer) > before, what=answer)


def router_metrics(site):
    return site.http.get("/v1/cluster").json()["metrics_urls"][0]


def test_the_greeting_gives_the_dashboards_address(site):
    assert f"Dashboard: {site.url}/dashboard\n" in site.log.read_text()
    assert "<title>Baton" in site.http.get("/", follow_redirects=True).text


def test_a_trace_of_a_replay_has_its_ideal_reuse_and_every_command_reads_it(site):
    own = f"--url={site.url}", "--api-key=red-key", "--time-scale=0", "--json"
    run = baton("bench", *own, "--scale=0.01", "--sessions=3", "--turns=4")
    assert run.returncode == 0, run.stderr
    folder = site.folder / "trace"
    wait_for(lambda: sum(len(f.read_text().splitlines()) for f in folder.iterdir()) == 12)

    def reuse(sessions):
        total = sum(turn.num_prompt_tokens for session in sessions for turn in session.turns)
        return total - count_ideal_prefill_tokens(sessions)

    source = limit(load_sessions("synthetic", 0.01, 3), 4)
    assert reuse(load_sessions(folder)) == pytest.approx(reuse(source), rel=0.02)
    plot = f"--plot={site.folder / 'plan.png'}"
    for command in (["bench", *own, "--sessions=1"], ["simulate"], ["plan", plot]):
        run = baton(*command, f"--trace={folder}")
        assert run.returncode == 0, run.stdout + run.stderr


def test_the_greetings_curl_line_works_with_keys_and_the_frontend_has_its_flags(site):
    greeting = site.log.read_text()
    assert f"kill -HUP {site.up.pid}`" in greeting
    (line,) = (each for each in greeting.splitlines() if "curl" in each)
    script = f"BATON_API_KEY=red-key; {line} -sS --noproxy '*'"
    answer = json.loads(subprocess.check_output(script, shell=True))
    assert answer["choices"][0]["message"]["role"] == "agent", "the frontend's flag after `--`"


def test_one_log_line_says_where_the_time_went_and_why(site):
    with streaming(site, 8) as seen:
        pass
    for line in (seen.line, logged(site.folder / "router.log", seen.id, "ended")):
        seconds = {k.removesuffix("_seconds"): float(v) for k, v in line.items() if "seconds" in k}
        assert 0 < seconds["queue"] + seconds["remote_prefill"] <= seconds["first_token"] + 1e-3
        whole = seconds["first_token"] + seconds["decode"]
        assert seconds["transfer"] > 0 and whole == pytest.approx(seconds["seconds"], abs=0.05)
        assert line["prefill_worker"] == seen.headers["x-baton-prefill"] != line["decode_worker"]
        assert line["reason"] == seen.headers["x-baton-reason"]
        assert "; predicted first token in " in line["reason"]


def test_a_router_that_no_gateway_uses_is_listed_and_is_a_target(site):
    def listed(kind):
        return [(each["role"], each["state"]) for each in site.http.get("/v1/cluster").json()[kind]]

    workers = [f"--worker={w['address']}" for w in site.http.get("/v1/cluster").json()["workers"]]
    port, metrics_port = free_port(), free_port()
    shared = f"--config={children_config(site.folder)}"
    own = shared, f"--port={port}", f"--metrics-port={metrics_port}"
    with component(site.folder, "second", "router", *own, *workers):
        wait_for(lambda: listed("routers") == [("router", "ready")] * 2, 60, "the second router")
        gateways, others = site.http.get("/v1/targets").json()
        shown = baton("status", f"--url={site.url}", "--api-key=red-key").stdout
    assert len(gateways["targets"]) == 1 and len(others["targets"]) == 4
    assert f"{HOST}:{metrics_port}" in others["targets"]
    assert listed("stores") == [("master", "ready"), ("store", "ready")]
    roles = [line.split()[0] for line in shown.splitlines()[-5:]]
    assert roles == ["gateway", "router", "router", "master", "store"]


@pytest.mark.parametrize("width", [360, 1440])
def test_the_dashboard_shows_every_part_and_miss_reasons_at_any_width(site, width):
    with browser_page(viewport={"width": width, "height": 800}) as page:
        open_dashboard(page, site.url, "admin-key")
        assert page.locator(".part").count() >= 4
        assert "new_tokens" in page.locator("td.miss").all_inner_texts()
        # In one call, since the page replaces its rows every second.
        edges = "all => all.map(each => each.getBoundingClientRect().right)"
        rights = page.eval_on_selector_all("tr:first-child td, .part", edges)
        assert 0 < max(rights) <= width and page.problems == []


def test_grpc_calls_count_on_the_router_for_the_admin_alone(site):
    url = router_metrics(site)
    assert generate(site, "red-key") == 3
    wait_for(lambda: tenant_tokens(site.http, "red", url) == [20, 0, 3])
    assert "baton_tenant" not in site.http.get(url).text


def test_the_launcher_leaves_the_users_file_alone(site):
    assert site.file.read_text() == settings(site.folder, "red")


def test_sighup_swaps_keys_and_admission_and_cuts_no_stream(site):
    pids = {path.name: path.read_text() for path in site.folder.glob("*.pid")}
    admission = {"first_token_seconds": 500}
    with streaming(site, 200):
        reload(site, settings(site.folder, "blue", admission=admission), "Reloaded")
        wait_for(lambda: (statuses(site, "blue-key"), statuses(site, "red-key")) == ({200}, {401}))
    wait_for(lambda: generate(site, "blue-key") == 3)
    assert generate(site, "red-key") == grpc.StatusCode.UNAUTHENTICATED

    reload(site, "security: {tenants: [", "Reload refused")
    assert statuses(site, "blue-key") == {200}
    reload(site, settings(site.folder, "red", "blue", admission=admission), "Reloaded")
    wait_for(lambda: statuses(site, "red-key") == {200})
    target = 'baton_target_seconds{stage="first_token"} 500.0'
    assert target in site.http.get(router_metrics(site)).text
    assert {path.name: path.read_text() for path in site.folder.glob("*.pid")} == pids


@pytest.mark.parametrize("victim", ["decode-0", "router"])
def test_a_tenant_is_charged_what_it_was_told_through_a_failover(site, victim):
    before = tenant_tokens(site.http, "red")
    with streaming(site, 150 + len(victim)) as seen:
        os.kill(int((site.folder / f"{victim}.pid").read_text()), signal.SIGKILL)
    cached = seen.usage["prompt_tokens_details"]["cached_tokens"]
    told = [seen.usage["prompt_tokens"], cached, seen.usage["completion_tokens"]]
    after = tenant_tokens(site.http, "red")
    assert [b - a for a, b in zip(before, after, strict=True)] == told
    assert [int(seen.line[f"{kind}_tokens"]) for kind in ("input", "cached", "output")] == told
    assert int(seen.line["failovers"]) >= 1
    ended = wait_for(lambda: logged(site.folder / "router.log", seen.id, "ended"))
    assert int(ended["output_tokens"]) == told[2]


def test_a_restarted_router_has_the_reloaded_keys(site):
    assert wait_for(lambda: generate(site, "blue-key") == 3)


def test_closing_the_terminal_stops_every_process(site):
    started = psutil.Process(site.up.pid).children(recursive=True)
    os.close(site.screen)
    assert site.up.wait(30) == 0
    wait_for(lambda: not any(map(is_alive, started)), what="every process to end")

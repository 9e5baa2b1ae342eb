"""One real cluster with keys, watched by a real Prometheus, a trace collector and Chromium."""

import json
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
import yaml

from tests.support.answers import assert_same, complete, fresh_salt, prompt_of
from tests.support.browser import browser_page, open_dashboard
from tests.support.cluster import SMALL_CACHE, Cluster, free_port, wait_for
from tests.support.collector import collector
from tests.support.programs import REPOSITORY, program

pytestmark = pytest.mark.engine

KEY, ADMIN_KEY = "tenant-key", "admin-key"
RULES = REPOSITORY / "deploy/alerts/baton.rules.yaml"
SETTINGS = {
    "security": {"tenants": {"team-a": {"keys": [KEY]}}, "admin_key": ADMIN_KEY},
    # One profile for both roles, whose batch a few streams fill. Its steps must stay shorter than
    # the autoscaler's window on a busy machine, or the demand would swing.
    "vllm_args": ["--max-num-seqs=4", "--max-num-batched-tokens=128", *SMALL_CACHE],
    # Out of the way, but set, so that they are exported.
    "admission": {"first_token_seconds": 600, "inter_token_seconds": 60},
    "autoscale": {
        "change_roles": True,
        "window_seconds": 3,
        "up_seconds": 1,
        "role_change_seconds": 2,
    },
}


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched")
    with collector() as sink, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "200")
        telemetry = {"log_format": "json", "otlp_endpoint": sink.url}
        path = folder / "settings.json"
        path.write_text(json.dumps({**SETTINGS, "telemetry": telemetry}))
        with Cluster(folder, f"--config={path}", "--prefill=2", api_key=KEY) as cluster:
            cluster.spans = sink.spans
            yield cluster


@pytest.fixture(scope="module")
def prometheus(watched):
    """Set up as docs/observability.md says, but for the intervals."""
    key = {"type": "Bearer", "credentials": KEY}
    discovery = {"url": f"{watched.url}/v1/targets", "authorization": key}
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [{"job_name": "baton", "http_sd_configs": [discovery]}],
    }
    folder, address = watched.folder, f"127.0.0.1:{free_port()}"
    (folder / "prometheus.yaml").write_text(json.dumps(settings))
    command = [program("prometheus"), "--config.file=prometheus.yaml", "--storage.tsdb.path=tsdb"]
    with (
        open(folder / "prometheus.txt", "w") as log,
        subprocess.Popen(
            [*command, f"--web.listen-address={address}"], cwd=folder, stderr=log
        ) as process,
        httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False, timeout=30) as http,
    ):

        def ask(path, **parameters):
            response = http.get(path, params=parameters)
            assert response.status_code == 200, (parameters, response.text)
            return response.json()["data"]

        try:
            wait_for(lambda: "Server is ready" in (folder / "prometheus.txt").read_text(), 60)
            yield ask
        finally:
            process.terminate()


@contextmanager
def traffic(cluster, num_clients, prompt_tokens, answer_tokens, route="auto"):
    """Yields the answers as they come. Any request that fails or falls short fails the test."""
    answers, stopping = [], threading.Event()

    def client():
        while not stopping.is_set():
            answer = complete(cluster, prompt_of(prompt_tokens), route, max_tokens=answer_tokens)
            assert len(answer.tokens) == answer_tokens
            answers.append(answer)

    with ThreadPoolExecutor(num_clients) as threads:
        clients = [threads.submit(client) for _ in range(num_clients)]
        try:
            yield answers
        finally:
            stopping.set()
            for each in clients:
                each.result()


def log_records(cluster, name):
    """Mooncake's native library writes its own lines, which do not start with a brace."""
    lines = (cluster.folder / f"{name}.log").read_text().splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def test_one_trace_and_one_id_follow_a_request_through_every_process(watched, prometheus):
    trace_id, caller = "4b" * 16, "0f" * 8
    response = watched.http.post(
        "/v1/completions",
        json={"model": watched.model, "prompt": prompt_of(200), "max_tokens": 4},
        headers={
            "x-request-id": "follow-me",
            "traceparent": f"00-{trace_id}-{caller}-01",
            "x-baton-route": "disaggregated",
        },
    )
    assert (response.status_code, response.headers["x-request-id"]) == (200, "follow-me")

    def whole_trace():
        spans = [span for span in watched.spans if span.trace_id == trace_id]
        return spans if len(spans) >= 7 else None

    spans = wait_for(whole_trace)
    names = {caller: "the client"} | {span.id: span.name for span in spans}
    assert {(span.service, span.name, names[span.parent]) for span in spans} == {
        ("baton-gateway", "POST /v1/completions", "the client"),
        ("baton-router", "route", "POST /v1/completions"),
        ("baton-router", "queue", "route"),
        ("baton-router", "remote prefill", "route"),
        ("baton-worker", "prefill", "route"),
        ("baton-worker", "decode", "route"),
        ("baton-worker", "pull", "decode"),
    }
    workers = [response.headers[f"x-baton-{role}"][:-9] for role in ("prefill", "decode")]
    for name in ("gateway", "router", *workers):
        records = log_records(watched, name)
        (record,) = [each for each in records if "follow-me" in each.get("request_id", "")]
        assert (record["component"], record["trace_id"]) == (name, trace_id)
    assert any(record["logger"].startswith("vllm.") for record in records)


def test_vllms_own_metrics_tell_computed_tokens_from_moved_ones(watched):
    def counts():
        sources = ("local_compute", "external_kv_transfer")
        return [watched.metric("vllm:prompt_tokens_by_source_total", source=s) for s in sources]

    before = counts()
    complete(watched, prompt_of(100), "disaggregated")
    assert [after - start for start, after in zip(before, counts(), strict=True)] == [100, 99]


def test_the_dashboard_shows_a_loaded_cluster_to_its_admin_alone(watched):
    assert watched.http.get("/v1/activity").status_code == 403
    with traffic(watched, 1, 100, 16) as answers, browser_page() as page:
        open_dashboard(page, watched.url, ADMIN_KEY)
        newest = page.inner_text("#requests td")
        wait_for(lambda: answers and page.inner_text("#requests td") != newest, what="an update")
        page.wait_for_selector("#charts path.line[d^=M]", state="attached")
        assert page.locator(".worker .name").all_inner_texts() == [
            worker["id"] for role in ("prefill", "decode") for worker in watched.workers(role)
        ]
        assert page.inner_text("#requests td.tenant") == "team-a"
        assert page.problems == []
        assert all(url.startswith(watched.url) for url in page.requested)


def test_a_worker_changes_role_with_the_traffic_and_no_request_fails(watched):
    def ids(role):
        return {worker["id"] for worker in watched.workers(role)}

    def has_served(role, worker_id, answers):
        return any(answer.headers[f"x-baton-{role}"] == worker_id for answer in answers)

    pids, prefillers = {worker["pid"] for worker in watched.workers()}, ids("prefill")
    expected = complete(watched, prompt_of(150), "local")
    with traffic(watched, 3, 400, 1, "disaggregated") as answers:
        wait_for(lambda: len(answers) >= 3, 60, "long prompts")
    assert ids("prefill") == prefillers

    with traffic(watched, 8, 8, 40) as answers:
        (mover,) = wait_for(lambda: ids("decode") & prefillers, 60, "a second decode worker")
        wait_for(lambda: has_served("decode", mover, answers), 60, "its first answer")
        assert watched.metric("baton_wanted_workers", role="decode") >= 2
    assert_same(complete(watched, prompt_of(150), "disaggregated"), expected)

    # And back, with answers under way on the worker that moves.
    with traffic(watched, 2, 8, 30), traffic(watched, 3, 400, 1, "disaggregated") as answers:
        wait_for(lambda: ids("prefill") == prefillers, 60, "its return")
        answers.clear()
        wait_for(lambda: has_served("prefill", mover, answers), 60, "its first prefill")
    assert {worker["pid"] for worker in watched.workers()} == pids
    assert watched.metric("baton_errors_total") == watched.metric("baton_failovers_total") == 0


@pytest.fixture(scope="module")
def query(watched, prometheus):
    """Once Prometheus has scraped the cluster before and after a session of two turns."""

    def query(expression):
        return prometheus("/query", query=expression)["result"]

    wait_for(lambda: len(query("up == 1")) >= 5, 60, "the gateway, the router and the workers")
    salt, prompt = fresh_salt(), prompt_of(200)
    answer = complete(watched, prompt, "disaggregated", salt)
    complete(watched, [*prompt, *answer.tokens, 40], "local", salt)
    wait_for(lambda: query("rate(baton_cached_tokens_total[1m]) > 0"), what="a scrape")
    wait_for(lambda: len(query("count_over_time(up[1m]) > 2")) >= 5, what="three scrapes")
    return query


def test_every_dashboard_query_finds_data(query):
    panels = [
        target["expr"].replace("$namespace", ".*").replace("$__rate_interval", "5m")
        for path in (REPOSITORY / "deploy/dashboards").glob("*.json")
        for panel in json.loads(path.read_text())["panels"]
        for target in panel["targets"]
    ]
    assert len(panels) > 50
    assert [expression for expression in panels if not query(expression)] == []


def test_every_alert_reads_exported_series_and_stays_quiet(query, prometheus):
    groups = yaml.safe_load(RULES.read_text())["groups"]
    alerts = {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}
    selectors = re.findall(r"baton_\w+(?:\{[^}]*\})?", " ".join(alerts.values()))
    # A healthy gateway has no series for a status that it never sent.
    assert [s for s in selectors if not query(s.replace('status=~"5.."', 'status="200"'))] == []
    loaded = [rule for group in prometheus("/rules")["groups"] for rule in group["rules"]]
    assert {rule["name"]: rule["health"] for rule in loaded} == dict.fromkeys(alerts, "ok")
    assert {name for name in alerts if query(alerts[name])} <= {"BatonPoolShort"}


def test_no_label_names_a_tenant_or_a_worker(watched, query):
    values = {
        value for series in query('{__name__=~"baton_.+"}') for value in series["metric"].values()
    }
    assert "decode" in values
    assert not values & {"team-a", *(worker["id"] for worker in watched.workers())}


def test_every_metric_in_the_manual_is_exported(query, prometheus):
    exported = set(prometheus("/label/__name__/values"))
    manual = (REPOSITORY / "docs/observability.md").read_text()
    named = set(re.findall(r"`((?:baton_|vllm:)\w+)", manual))
    assert {name for name in named if not {name, f"{name}_count"} & exported} == {
        "baton_tenant_tokens_total"  # this Prometheus does not have the admin key
    }

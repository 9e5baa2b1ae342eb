"""A whole cluster with tenants, TLS on every link, and two gateway processes."""

import json
import ssl

import httpx
import psutil
import pytest

from baton.launch.process import stop_all
from tests.support.answers import prompt_of
from tests.support.certificates import write_certificate
from tests.support.cluster import HOST, SMALL_CACHE, START_SECONDS, component, free_port, wait_for

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """Yields a client, and a function that lists the processes on the gateway's port."""
    folder, port = tmp_path_factory.mktemp("secured"), free_port()
    tls = write_certificate(folder / "tls")
    security = {"tenants": {name: {"keys": [name]} for name in ("red", "blue")}}
    settings = {"security": security | {"tls": tls | {"http": True}}, "gateway": {"processes": 2}}
    (folder / "config.json").write_text(json.dumps(settings))
    arguments = "up", f"--port={port}", f"--log-dir={folder}", f"--config={folder / 'config.json'}"
    options = {
        "base_url": f"https://{HOST}:{port}",
        "verify": ssl.create_default_context(cafile=tls["cert_file"]),
        "headers": {"connection": "close"},  # so that requests spread over the processes
    }

    def listeners():
        sockets = (s for s in psutil.net_connections("tcp") if s.status == psutil.CONN_LISTEN)
        return [psutil.Process(s.pid) for s in sockets if s.laddr.port == port and s.pid]

    with (
        component(folder, "up", *arguments, "--", *SMALL_CACHE) as up,
        httpx.Client(timeout=120, trust_env=False, **options) as http,
    ):

        def has_started():
            assert not up.has_exited, up.log.read_text()
            return "Ctrl-C" in up.log.read_text() and len(listeners()) == 2

        wait_for(has_started, START_SECONDS, "baton up")
        yield http, listeners
        survivors = listeners()
        stop_all([up], grace_seconds=15)
    assert psutil.wait_procs(survivors, 30)[1] == []


def num_cached(http, key, prompt, **fields):
    response = http.post(
        "/v1/completions",
        json={"prompt": prompt, "max_tokens": 1, **fields},
        headers={"authorization": f"Bearer {key}", "x-baton-route": "disaggregated"},
    )
    assert response.status_code == 200, response.text
    assert response.headers["x-baton-prefill"] != response.headers["x-baton-decode"]
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_no_tenant_hits_anothers_cache(secured):
    http, prompt = secured[0], prompt_of(200, "tenants")
    assert [num_cached(http, key, prompt) for key in ("red", "red", "blue")] == [0, 199, 0]
    assert num_cached(http, "blue", prompt, cache_salt="red") == 0
    assert num_cached(http, "blue", prompt) == 199
    assert http.post("/v1/completions", json={"prompt": prompt}).status_code == 401


def test_a_dead_gateway_process_is_replaced_and_its_counts_stay(secured):
    (http, listeners), prompt = secured, prompt_of(20, "processes")

    def num_answered():
        name = 'baton_gateway_responses_total{route="/v1/completions",status="200"}'
        lines = http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    for _ in range(4):
        num_cached(http, "red", prompt)
    wait_for(lambda: num_answered() >= 4)
    before, victim = num_answered(), listeners()[0]
    victim.kill()
    victim.wait(30)
    assert num_cached(http, "red", prompt) == 19
    wait_for(lambda: num_answered() > before)
    wait_for(lambda: len(listeners()) == 2, 120)

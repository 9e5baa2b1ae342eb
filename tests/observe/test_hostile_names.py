"""The page and the terminal, fed by a real router whose worker and tenant have hostile names.

Settings refuse such names, so here they come over the wire: from a stand-in worker's hello, and
from a stream that poses as a gateway's.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from fastapi import FastAPI

from cluster_api.channels import open_server
from cluster_api.config import load_config
from cluster_api.errors import error_output
from cluster_api.proto import generation_pb2 as pb
from cluster_api.proto.worker_pb2 import Hello, Load, Report
from cluster_api.proto.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from gateway.auth import guard_app
from gateway.cluster_routes import cluster_routes
from gateway.relay import Relay
from tests.support.browser import browser_page, open_dashboard
from tests.support.cluster import component, free_port, wait_for

pytestmark = pytest.mark.engine

WORKER = "<img src=x onerror=alert(1)>[/bold]\x1b[2J"
TENANT = '"><script>alert(2)</script>'
REQUEST = "</td><svg onload=alert(3)>"
ERROR = "<iframe src=//127.0.0.1:1>[link=x]"
ADMIN_KEY, SECRET = "admin-key", "cluster-secret"
SECURITY = {"api_key": "tenant-key", "admin_key": ADMIN_KEY, "cluster_secret": SECRET}


class HostileWorker(WorkerServicer):
    """Answers a prompt of one token, and refuses a longer one."""

    async def Session(self, request_iterator, context):
        sizes = {"max_tokens": 99, "vocab_size": 99, "max_running": 9, "max_step_tokens": 99}
        hello = Hello(worker_id=WORKER, role="decode", block_size=64, **sizes)
        load, reports = Load(capacity_bytes=1 << 30), asyncio.Queue()

        async def answer():
            async for batch in request_iterator:
                for submit in (c.submit for c in batch.commands if c.HasField("submit")):
                    output = pb.Output(token_ids=[5], finish=pb.FINISH_STOP)
                    if len(submit.request.packed_token_ids) > 4:
                        output = error_output("", pb.Error.INVALID, ERROR)
                    output.request_id = submit.attempt_id
                    reports.put_nowait(output)

        reader = asyncio.create_task(answer())
        yield Report(hello=hello, load=load, sequence=1)
        for sequence in range(2, 10**6):
            await asyncio.sleep(0.05)
            outputs = [reports.get_nowait() for _ in range(reports.qsize())]
            yield Report(outputs=outputs, load=load, sequence=sequence)
        reader.cancel()


async def serve(config, worker_port, started):
    worker = open_server(config, worker_port)
    add_WorkerServicer_to_server(HostileWorker(), worker)
    await worker.start()
    relay, app = Relay(config, lambda outputs: None), FastAPI()
    guard_app(app, config)
    app.include_router(cluster_routes(relay))
    server = uvicorn.Server(uvicorn.Config(app, port=config.port, log_config=None))
    started.set_result(server)
    serving, number = asyncio.create_task(server.serve()), 0
    while not serving.done():
        number += 1
        request = pb.GenerateRequest(request_id=f"{REQUEST}{number}", tenant=TENANT)
        request.packed_token_ids = bytes(4 * (1 + number % 2))
        relay.submit(request)
        await asyncio.sleep(0.05)
    relay.close()
    await worker.stop(0)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder, worker_port, started = tmp_path_factory.mktemp("hostile"), free_port(), Future()
    router = {"port": free_port(), "workers": [f"127.0.0.1:{worker_port}"]}
    settings = {"port": free_port(), "router": router, "security": SECURITY}
    (folder / "settings.json").write_text(json.dumps(settings))
    config = load_config(folder / "settings.json", environment={})
    thread = threading.Thread(target=lambda: asyncio.run(serve(config, worker_port, started)))
    thread.start()
    server, url = started.result(30), f"http://127.0.0.1:{config.port}"
    http = httpx.Client(base_url=url, headers={"x-api-key": ADMIN_KEY}, trust_env=False)

    def outcomes():
        return {each["outcome"] for each in http.get("/v1/activity").json().get("requests", ())}

    try:
        with component(folder, "router", "router", f"--config={folder}/settings.json") as child:
            wait_for(lambda: server.started and outcomes() >= {"stop", "invalid"}, 60)
            yield SimpleNamespace(url=url, http=http, router=child)
    finally:
        server.should_exit = True
        thread.join()


def watch(rig, key, until, *flags):
    """What `baton status --watch` prints up to a line with `until`, when it gets Ctrl-C."""
    command = [sys.executable, "-m", "baton", "status", "--watch", f"--url={rig.url}", *flags]
    wide = {**os.environ, "COLUMNS": "200", "BATON_API_KEY": key}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=wide) as process:
        lines = []
        while not lines or until not in lines[-1]:
            lines.append(process.stdout.readline())
            assert lines[-1], "it ended"
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 0
    return "".join(lines)


def test_the_terminal_shows_markup_and_escapes_as_text(rig):
    text = watch(rig, ADMIN_KEY, f"invalid {ERROR}")
    assert WORKER.replace("\x1b", "\\x1b") in text and TENANT[:8] in text
    assert "\x1b" not in text + rig.router.log.read_text()


def test_a_tenant_may_watch_the_workers_but_not_the_requests(rig):
    frame = json.loads(watch(rig, "tenant-key", "workers", "--json"))
    assert "requests" not in frame and frame["routers"] and "admin key" in frame["error"]


def test_only_the_pages_own_files_are_served(rig):
    for name in ("routes.py", "..%2Fauth.py", "nothing.js"):
        assert rig.http.get(f"/dashboard/{name}").status_code == 404


def test_a_large_fleets_page_puts_trouble_first_and_shows_both_ends_of_a_handoff(rig):
    activity = rig.http.get("/v1/activity").json()
    ids = [f"k3-baton-decode-{index}-1-r15-0a1b2c3d" for index in range(200)]
    activity["workers"] = [activity["workers"][0] | {"id": each, "state": "ready"} for each in ids]
    activity["workers"][-1]["state"] = "unhealthy"
    pair = {"prefill_worker": "k3-baton-prefill-0-1-0a1b2c3d", "decode_worker": ids[150]}
    placed = next(each for each in activity["requests"] if each["placements"])
    activity["requests"] = [placed | {"placements": [placed["placements"][0] | pair]}]
    with browser_page() as page:
        page.route("**/v1/activity", lambda route: route.fulfill(json=activity))
        open_dashboard(page, rig.url)
        assert page.text_content(".worker .name") == ids[-1]
        names = page.locator("td.path span")
        assert names.all_text_contents() == ["prefill-0-1", "decode-150-1-r15"]
        assert names.evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")


def test_the_page_shows_markup_as_text_and_says_when_it_goes_stale(rig):
    with browser_page() as page:
        page.goto(f"{rig.url}/dashboard")
        page.fill("#key", "tenant-key")
        page.press("#key", "Enter")
        page.wait_for_selector("#status:has-text('needs the admin key')")
        assert not page.is_visible("main")

        open_dashboard(page, rig.url, ADMIN_KEY)
        assert page.text_content(".worker .name") == WORKER
        assert page.text_content("#requests td.tenant") == TENANT
        assert WORKER in page.text_content("#events")
        page.fill("#filter", "invalid")
        cells = page.locator("#requests tr").first.locator("td").all_text_contents()
        assert cells[0].startswith(REQUEST) and cells[-2:] == [WORKER, f"invalid: {ERROR}"]
        assert page.locator("main :is(img, script, iframe, [onload], [onerror])").count() == 0
        assert page.problems == []
        assert all(url.startswith(rig.url) for url in page.requested)

        rig.router.process.kill()
        page.wait_for_selector("#status:text-is('no router answers')")
        assert page.is_visible("#requests")

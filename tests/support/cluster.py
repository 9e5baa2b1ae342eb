"""Real clusters and single components, started through the `baton` command."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from baton.launch.ports import free_ports
from baton.launch.process import stop_all
from tests.support.forks import QuickChild

HOST = "127.0.0.1"
START_SECONDS = 240
SMALL_CACHE = "--max-model-len=4096", f"--kv-cache-memory-bytes={256 << 20}"


def wait_for(condition, seconds=30, what="the condition"):
    """Polls until `condition()` is truthy, and returns that value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return value


def freeze(pid):
    """Returns once every thread has stopped. On a busy machine some run on after the signal."""

    def is_frozen():
        with suppress(FileNotFoundError, ProcessLookupError):  # a thread has just ended
            threads = Path(f"/proc/{pid}/task").glob("*/stat")
            return all(each.read_text().rpartition(")")[2].split()[0] in "TZ" for each in threads)

    os.kill(pid, signal.SIGSTOP)
    wait_for(is_frozen, what="the process to stop")


def free_port():
    return free_ports(HOST, 1)[0]


def baton(*arguments, **options):
    command = [sys.executable, "-m", "baton", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, **options)


@contextmanager
def component(folder, name, *arguments, environment=None):
    """One `baton ARGUMENTS` process with its log in `folder`. It does not wait for the start."""
    child = QuickChild(name, list(map(str, arguments)), folder / f"{name}.log", environment or {})
    child.environment = {"OMP_NUM_THREADS": "1", **child.environment}
    child.start()
    try:
        yield child
    finally:
        stop_all([child])


class Cluster:
    """`baton up ARGUMENTS` on free ports. Use it in a `with` block."""

    def __init__(self, folder, *arguments, api_key=None, port=None):
        self.folder, self.port = folder, port or free_port()
        self.url, self.grpc_address = f"http://{HOST}:{self.port}", f"{HOST}:{self.port + 1}"
        headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, trust_env=False)
        own = ["up", f"--port={self.port}", f"--log-dir={folder}", *map(str, arguments)]
        self.launcher = QuickChild("up", own, folder / "up.log")

    def __enter__(self):
        self.launcher.start()
        try:
            wait_for(self._has_started, START_SECONDS, "baton up")
        except BaseException:
            self.__exit__()
            raise
        self.model = self.http.get("/v1/models").json()["data"][0]["id"]
        return self

    def __exit__(self, *_):
        stop_all([self.launcher], grace_seconds=15)

    def _has_started(self):
        assert not self.launcher.has_exited, self.launcher.log.read_text()
        return "Ctrl-C" in self.launcher.log.read_text()

    def workers(self, role=None):
        workers = self.http.get("/v1/cluster").json()["workers"]
        return [w for w in workers if w["state"] == "ready" and role in (None, w["role"])]

    def kill(self, worker, number=signal.SIGKILL):
        os.kill(worker["pid"], number)

    def metric(self, name, **labels):
        """The sum of one sample over the router and every worker."""
        total = 0.0
        for url in self.http.get("/v1/cluster").json()["metrics_urls"]:
            for family in text_string_to_metric_families(self.http.get(url).text):
                total += sum(
                    sample.value
                    for sample in family.samples
                    if sample.name == name and labels.items() <= sample.labels.items()
                )
        return total

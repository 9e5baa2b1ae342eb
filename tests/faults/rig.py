"""One prefill and two decode workers that tests may break, and streams through them."""

import json
import os
import signal
import threading
from contextlib import contextmanager, suppress
from itertools import count

from baton.chaos.load import SAMPLINGS
from baton.chaos.streams import RecordedStream, find_difference
from baton.launch.process import is_alive
from kv_transfer.pool.names import MARKER
from tests.support.answers import complete, fresh_salt, prompt_of
from tests.support.cluster import HOST, SMALL_CACHE, Cluster, free_port, freeze, wait_for
from tests.support.programs import REPOSITORY
from tests.support.store import names_in

STALL_SECONDS = 5
LEASE_SECONDS = 6
WORKERS = ("decode-0", "decode-1", "prefill-0")


class FaultRig(Cluster):
    def __init__(self, folder):
        first, self.spare_router_port = free_port(), free_port()
        settings = {
            "router.port": first,
            "gateway.routers": f'["{HOST}:{first}", "{HOST}:{self.spare_router_port}"]',
            "health.stall_seconds": STALL_SECONDS,
            "health.canary_seconds": 2,
            "health.failover_seconds": 30,
            "transfer.lease_seconds": LEASE_SECONDS,
            "pool.idle_seconds": 0.5,
        }
        flags = [*SMALL_CACHE, "--worker-extension-cls=tests.faults.sabotage.Extension"]
        own = [f"--set={name}={value}" for name, value in settings.items()]
        super().__init__(folder, "--decode=2", *own, "--", *flags)
        self.grpc_address, self.orders = f"{HOST}:{first}", folder / "orders"
        self.orders.mkdir()
        self._lengths = count(310, 10)  # the pool's names tell entries apart by their lengths
        self.launcher.environment = {"SABOTAGE_FOLDER": self.orders, "PYTHONPATH": REPOSITORY}
        # The worst case: a read that was given up is still open when its peer wakes.
        self.launcher.environment["MC_TRANSFER_TIMEOUT"] = "60"

    def pid(self, name):
        """Of a process's name, or a worker's id."""
        file = self.folder / f"{name}.pid"
        file = file if file.exists() else self.folder / f"{name.rpartition('-')[0]}.pid"
        return int(file.read_text())

    def strike(self, name, number=signal.SIGKILL):
        os.kill(self.pid(name), number)

    @contextmanager
    def frozen(self, name):
        pid = self.pid(name)
        os.killpg(pid, signal.SIGSTOP)
        freeze(pid)
        try:
            yield
        finally:
            os.killpg(pid, signal.SIGCONT)

    def sabotage(self, order, *names):
        for name in names or WORKERS:
            (self.orders / "next").write_text(order)
            (self.orders / "next").rename(self.orders / str(self.pid(name)))

    def pending_orders(self):
        return [text for file in list(self.orders.iterdir()) if (text := _read(file))]

    def mend(self):
        for file in list(self.orders.iterdir()):
            file.unlink(missing_ok=True)

    def evict_parked(self, *names):
        self.mend()
        self.sabotage("evict", *names)
        wait_for(lambda: not self.pending_orders())
        pids = set(map(self.pid, names or WORKERS))
        wait_for(lambda: not any(w["parked_bytes"] for w in self.workers() if w["pid"] in pids))

    def view(self):
        """Every worker by id, in whatever state. Empty while no router answers."""
        return {each["id"]: each for each in self.http.get("/v1/cluster").json().get("workers", ())}

    def total(self, *fields):
        return sum(worker[field] for worker in self.view().values() for field in fields)

    def await_whole(self):
        def is_whole():
            ready = {each["pid"] for each in self.view().values() if each["state"] == "ready"}
            return ready == set(map(self.pid, WORKERS)) and all(map(is_alive, ready))

        wait_for(is_whole, 120, "every worker to be ready")

    def await_idle(self, seconds=5):
        held = "running", "leased_bytes", "used_bytes"
        wait_for(lambda: not self.total(*held), seconds, "all memory and load to return")

    def body(self, sampling="greedy", length=100, seed=0, **fields):
        prompt = prompt_of(length, seed)
        given = {"model": self.model, "prompt": prompt, "max_tokens": 45, "logprobs": 2, "seed": 7}
        return given | SAMPLINGS[sampling] | fields

    def answer(self, body, route="local"):
        """Cold, unless the body has a salt."""
        return self.begin(body, route).end()

    def answers(self, bodies):
        return [running.end() for running in [self.begin(body, "local") for body in bodies]]

    @property
    def store_address(self):
        return json.loads((self.folder / "config.json").read_text())["pool"]["address"]

    def pooled_session(self, seconds=30):
        """A prompt, its salt and one worker's answer. Returns once the pool holds the prompt."""
        prompt, salt = prompt_of(next(self._lengths)), fresh_salt()
        answer, marker = complete(self, prompt, "local", salt), f"/{MARKER}/{len(prompt) - 1}/"

        def is_written():
            with suppress(OSError):
                return any(marker in name for name in names_in(self.store_address))

        wait_for(is_written, seconds, "a write to the pool")
        return prompt, salt, answer

    def begin(self, body, route="auto"):
        return Running(self, {"cache_salt": fresh_salt()} | body, route)

    def begin_slowly(self, body, route="auto", num_tokens=5):
        """Returns in mid-stream. The workers crawl until `mend`, or another order."""
        self.sabotage("crawl")
        running = self.begin(body, route)
        wait_for(lambda: len(running.stream.tokens) >= num_tokens, what="the first tokens")
        return running


class Running:
    def __init__(self, rig, body, route):
        self.stream = RecordedStream()
        self._reader = threading.Thread(target=self.stream.read, args=(rig.http, body, route))
        self._reader.start()

    @property
    def decode(self):
        return self.stream.headers["x-baton-decode"]

    def end(self):
        self._reader.join()
        return self.stream


def assert_undisturbed(actual, expected):
    assert (actual.error, expected.error) == ("", "")
    assert actual.tokens == expected.tokens
    assert find_difference(expected, actual, 1e-4, is_greedy=False) == ""


def _read(file):
    try:
        return file.read_text()
    except FileNotFoundError:
        return ""

"""A `baton up` whose processes can be found by name."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from baton.client import GatewayClient
from baton.launch.ports import free_ports
from baton.launch.process import ChildProcess, stop_all
from cluster_api.errors import UserError

_HOST = "127.0.0.1"
_START_SECONDS = 900


class OwnCluster:
    """Use it in a `with` block, on the main thread. It listens on loopback only."""

    def __init__(self, folder: Path, arguments: Sequence[str]) -> None:
        (port,) = free_ports(_HOST, 1)
        self.folder, self.url = folder, f"http://{_HOST}:{port}"
        self.client = GatewayClient(self.url, timeout_seconds=5)
        own = ["up", f"--host={_HOST}", f"--port={port}", f"--log-dir={folder}"]
        self._launcher = ChildProcess("up", [*own, *arguments], folder / "up.log")

    def __enter__(self) -> Self:
        self._launcher.start()
        try:
            self.wait_until(lambda: "Ctrl-C" in self._launcher.log.read_text(), "its start")
            self.model: str = self.client.model()["id"]
            self.names = sorted(name_of(worker) for worker in self.workers())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        stop_all([self._launcher], grace_seconds=15)

    def pid(self, name: str) -> int:
        return int((self.folder / f"{name}.pid").read_text())

    def memory_bytes(self, name: str) -> int:
        return int(psutil.Process(self.pid(name)).memory_info().rss)

    def workers(self) -> list[dict[str, Any]]:
        """The ready ones; none while no router answers."""
        try:
            return [each for each in self.client.cluster()["workers"] if each["state"] == "ready"]
        except UserError:
            return []

    def is_whole(self) -> bool:
        return {each["pid"] for each in self.workers()} == set(map(self.pid, self.names))

    def wait_until(
        self, condition: Callable[[], object], what: str, seconds: float = _START_SECONDS
    ) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if self._launcher.has_exited:
                raise UserError(self._launcher.explain_exit())
            if time.monotonic() > deadline:
                raise UserError(
                    f"the cluster took over {seconds:g} s for {what}: see {self.folder}"
                )
            time.sleep(0.2)


def name_of(worker: dict[str, Any]) -> str:
    return str(worker["id"].rpartition("-")[0])

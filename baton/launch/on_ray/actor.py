"""The actor that runs one engine on its node."""

import contextlib
import os
import signal
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from baton.launch.ports import free_ports
from baton.launch.process import ChildProcess, stop_all
from baton.launch.ranks import visible_gpus
from cluster_api.ray_node import advertise_node

_MAX_LOG_BYTES = 1 << 20


@dataclass(frozen=True)
class ActorAddress:
    host: str
    port: int
    rendezvous_port: int
    gpus: Sequence[str]
    """The real ones that Ray gave the actor."""


@dataclass(frozen=True)
class ActorStatus:
    log: bytes
    exit_reason: str | None


class WorkerActor:
    """The worker is a child process, so that this one can answer while the engine runs.

    The kernel ends the child with the actor, and Ray ends the actor with its launcher.
    """

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="baton-")
        self._log = Path(self._folder.name) / "worker.log"
        self._log.touch()
        self._reader = self._log.open("rb")
        self._child: ChildProcess | None = None

    def find_seat(self) -> ActorAddress:
        host = advertise_node()
        port, rendezvous_port = free_ports(host, 2)
        return ActorAddress(host, port, rendezvous_port, visible_gpus())

    def start(
        self, name: str, arguments: Sequence[str], settings: str, environment: Mapping[str, str]
    ) -> None:
        path = Path(self._folder.name) / "config.json"
        path.write_text(settings)
        self._child = ChildProcess(
            name, arguments, self._log, {**environment, "BATON_CONFIG": str(path)}
        )
        self._child.start()

    def poll(self) -> ActorStatus:
        """The log since the last call, and why the worker exited if it has."""
        assert self._child is not None
        has_exited = self._child.has_exited
        log = self._reader.read(-1 if has_exited else _MAX_LOG_BYTES)
        reason = self._child.explain_exit().partition(" (log: ")[0] if has_exited else None
        return ActorStatus(log, reason)

    def drain(self) -> None:
        """Only the worker's own process: it needs its ranks to the end."""
        assert self._child is not None and self._child.process is not None
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._child.process.pid, signal.SIGTERM)

    def stop(self) -> None:
        stop_all([self._child] if self._child else [])
        self._folder.cleanup()

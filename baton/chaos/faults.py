"""The faults, and a seeded order of them."""

import os
import random
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from baton.chaos.cluster import OwnCluster

Kind = Literal["kill", "restart", "pause", "freeze"]

# A pause ends before anyone gives the process up; a freeze outlasts every keepalive.
_STOPPED_SECONDS = {"pause": 2.0, "freeze": 10.0}
_RECOVERY_SECONDS = 300
# The first few matter most, and a short run has only those.
_MENU: tuple[tuple[Kind, str], ...] = (
    ("kill", "decode"),
    ("kill", "router"),
    ("kill", "store"),
    ("freeze", "prefill"),
    ("restart", "decode"),
    ("kill", "prefill"),
    ("freeze", "decode"),
    ("freeze", "router"),
    ("freeze", "store"),
    ("restart", "prefill"),
    ("restart", "router"),
    ("pause", "decode"),
    ("pause", "prefill"),
)


@dataclass(frozen=True)
class Fault:
    kind: Kind
    """A restart is a SIGTERM, which drains a worker."""
    target: str

    def __str__(self) -> str:
        return f"{self.kind} {self.target}"


def plan_faults(count: int, workers: Sequence[str], seed: int) -> list[Fault]:
    """The first worker of each role is never ended, so that a leak in it has time to show."""
    generator, faults = random.Random(seed), []
    for index in range(count):
        kind, part = _MENU[index % len(_MENU)]
        names = [name for name in workers if name.startswith(part)] or [part]
        mortal = names if kind in _STOPPED_SECONDS else names[1:] or names
        faults.append(Fault(kind, generator.choice(mortal)))
    generator.shuffle(faults)
    return faults


def inflict(cluster: OwnCluster, fault: Fault) -> None:
    """Returns when the cluster is whole again."""
    pid = cluster.pid(fault.target)
    if fault.kind in _STOPPED_SECONDS:
        os.killpg(pid, signal.SIGSTOP)
        try:
            time.sleep(_STOPPED_SECONDS[fault.kind])
        finally:
            os.killpg(pid, signal.SIGCONT)
    else:
        os.kill(pid, signal.SIGKILL if fault.kind == "kill" else signal.SIGTERM)
        cluster.wait_until(lambda: cluster.pid(fault.target) != pid, str(fault), _RECOVERY_SECONDS)
    cluster.wait_until(cluster.is_whole, str(fault), _RECOVERY_SECONDS)
